"""Brings Triton 3.6's interpreter closer to a GPU, and makes it report what a GPU would let pass.

`install()` must run before anything imports Triton. The interpreter then
- rounds to the nearest bfloat16 and multiplies bfloat16 matrices, as a GPU does;
- errs as a GPU does: it fuses products into sums, approximates `/` and `exp`, and drops NaN in `maximum`;
- refuses an access outside the launch's tensors, and a sum or product that overflows 32 bits;
- refuses an address that one program writes and another reads or writes, as their order is undefined;
- fills what a masked load without `other` skips with NaN or -1, as that is undefined too.
"""

import dataclasses
import functools
import os
import threading
import warnings

import numpy as np
import torch

most_programs = 2**31  # lowered, only the end of each grid runs, so that a huge tensor is barely touched


class Sanitizer:
    """Watches the memory of one launch."""

    def __init__(self, tensors):
        spans = sorted((t.data_ptr(), t.data_ptr() + _extent(t)) for t in tensors)
        self.starts = np.array([start for start, _ in spans], np.uint64)
        self.ends = np.maximum.accumulate(np.array([end for _, end in spans], np.uint64))
        self.knows_all_memory = True
        self.reads, self.writes = [], []

    def access(self, log, program, addresses, itemsize):
        if not addresses.size:
            return
        if self.knows_all_memory:
            low, high = addresses.min(), addresses.max()
            span = np.searchsorted(self.starts, low, side="right") - 1
            assert span >= 0 and high + itemsize <= self.ends[span], "an access outside every tensor"
        log.append((program, addresses))

    def check_races(self):
        if not self.writes:
            return
        written, writers = _flatten(self.writes)
        order = np.argsort(written, kind="stable")
        written, writers = written[order], writers[order]
        clash = (written[1:] == written[:-1]) & (writers[1:] != writers[:-1])
        assert not clash.any(), "two programs write one address"
        for program, read in self.reads:
            low, high = np.searchsorted(written, (read.min(), read.max() + np.uint64(1)))
            if low < high:
                at = np.searchsorted(written, read).clip(max=len(written) - 1)
                clash = (written[at] == read) & (writers[at] != program)
                assert not clash.any(), "a program reads what another writes"


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _flatten(log):
    programs = np.repeat([program for program, _ in log], [len(addresses) for _, addresses in log])
    return np.concatenate([addresses for _, addresses in log]), programs


def _widen(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _narrow(values):
    return torch.tensor(values).bfloat16().view(torch.uint16).numpy()


@functools.cache
def install():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

    assert not isinstance(tl.cdiv, triton.JITFunction), "Triton was imported before TRITON_INTERPRET was set"

    class Builder(InterpreterBuilder):
        sanitizer = None
        fuses = True
        skipped = 0  # programs at the start of the grid

        def create_get_program_id(self, axis):
            return TensorHandle(np.array([self.grid_idx[axis] + self.skipped], np.int32), tl.int32)

        def create_get_num_programs(self, axis):
            return TensorHandle(np.array([self.grid_dim[axis] + self.skipped], np.int32), tl.int32)

        def cast_impl(self, source, target):
            pair = source.dtype.scalar, target.scalar
            if pair == (tl.float32, tl.bfloat16):
                return TensorHandle(_narrow(source.data), tl.bfloat16)
            if pair == (tl.bfloat16, tl.float32):
                return TensorHandle(_widen(source.data), tl.float32)
            return super().cast_impl(source, target)

        def binary_op(self, left, right, operation):
            result = super().binary_op(left, right, operation)
            if result.data.dtype == np.int32 and operation in (np.add, np.subtract, np.multiply):
                exact = operation(left.data, right.data, dtype=np.int64)
                assert (result.data == exact).all(), "a 32-bit integer overflows"
            return result

        def create_fmul(self, left, right):
            product = super().create_fmul(left, right)
            product.attr["factors"] = left.data, right.data
            return product

        def fused(self, left, right, operation):
            result, terms = self.binary_op(left, right, operation), [left.data, right.data]
            for index, term in enumerate((left, right)):
                if self.fuses and "factors" in term.attr:
                    terms[index] = np.multiply(*term.attr["factors"], dtype=np.float64)
                    result.data = operation(*terms).astype(result.data.dtype)
                    break
            return result

        create_fadd = functools.partialmethod(fused, operation=np.add)
        create_fsub = functools.partialmethod(fused, operation=np.subtract)
        create_maxnumf = functools.partialmethod(binary_op, operation=np.fmax)
        create_minnumf = functools.partialmethod(binary_op, operation=np.fmin)

        def create_fdiv(self, left, right):
            return self.binary_op(left, right, lambda a, b: a * np.reciprocal(b))

        def create_exp(self, x):
            return self.unary_op(x, lambda x: np.exp2(x * np.float32(np.log2(np.e))))

        def create_dot(self, a, b, accumulator, *options):
            if a.dtype == tl.bfloat16:
                a, b = self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32)
            if a.dtype == tl.int8:  # NumPy's integer product is slow, and float64 holds these exactly
                product = (a.data.astype(np.float64) @ b.data.astype(np.float64)).astype(np.int32)
                return TensorHandle(product + accumulator.data, tl.int32)
            return super().create_dot(a, b, accumulator, *options)

        def create_int_to_ptr(self, *arguments):
            self.sanitizer.knows_all_memory = False
            return super().create_int_to_ptr(*arguments)

        def create_masked_load(self, pointers, mask, other, *options, **named):
            dtype = interpreter._get_np_dtype(pointers.get_element_ty())
            self.watch(self.sanitizer.reads, pointers, mask, dtype.itemsize)
            if other is None:
                ones = np.full(pointers.data.shape, -1, f"i{dtype.itemsize}").view(dtype)
                other = TensorHandle(ones, pointers.get_element_ty())
            return super().create_masked_load(pointers, mask, other, *options, **named)

        def create_masked_store(self, pointers, values, mask, *options):
            self.watch(self.sanitizer.writes, pointers, mask, values.data.itemsize)
            return super().create_masked_store(pointers, values, mask, *options)

        def watch(self, log, pointers, mask, itemsize):
            program = self.grid_idx[0]
            self.sanitizer.access(log, program, pointers.data[mask.data.astype(bool)], itemsize)

    builder = interpreter.interpreter_builder
    builder.__class__ = Builder
    # Two thirds of the time would go on an overflow check that is never raised, and on types never read.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    tl.core._type_for_tuple_values = lambda values, fields=None: None
    numpy_dtype = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda t: numpy_dtype(tl.uint64 if t.scalar.is_ptr() else t.scalar)

    run_grid, patch_language = GridExecutor.__call__, interpreter._patch_lang
    patched, one_at_a_time = [], threading.Lock()

    def patch_language_once(function):
        """Triton would do this again for each call of a helper, which takes longer than the helper."""
        if not patched:
            patched.append(patch_language(tl.sum.fn))
            patched.append(patch_language(function))
            tl.tensor.__index__ = lambda self: self.handle.data.item()  # its own fails on NumPy 2.4
        return interpreter._LangPatchScope()

    def run_grid_watched(self, *arguments, **named):
        with one_at_a_time, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            builder.sanitizer = Sanitizer([a for a in arguments if isinstance(a, torch.Tensor)])
            builder.fuses = named["enable_fp_fusion"]
            builder.skipped = max(0, self.grid[0] - most_programs)
            self.grid = (self.grid[0] - builder.skipped,)
            run_grid(self, *arguments, **named)
            builder.sanitizer.check_races()

    interpreter._patch_lang, GridExecutor.__call__ = patch_language_once, run_grid_watched
