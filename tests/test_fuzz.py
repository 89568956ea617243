"""Every op, on valid arguments bent at random, gives the portable back end's answer or a clear error.

Each tensor sits inside a buffer of 0xFF bytes, which are NaN as floats, so a stray read spoils the answer
and a stray write shows. A failure names its seed; `fuzz(name, seed, device)` repeats it.
"""

import collections
import math
import random
import traceback
from unittest import mock

import pytest
import torch
from op_samples import OP_NAMES, samples
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from apex import _backends
from apex._backends import portable

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OTHER_DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.complex64,
    torch.float8_e5m2,
]
SIZES = [0, 1, 2, 3, 4, 7, 15, 16, 17, 32, 33, 64, 66, 100, 130]
INDICES = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 5, 15, 16, 17, 127, 128, 10_000, 2**31 - 1]
MARGIN = 64  # elements on each side of a tensor


class Call:
    """An op's arguments by name, as plain CPU tensors, and how each tensor is to be laid out."""

    def __init__(self, name, seed, device):
        self.floats = FLOATS[:3] if device == "npu" else FLOATS  # Ascend has no float64
        self.op, self.random = getattr(torch.ops.apex, name).default, random.Random(seed)
        sample = self.random.choice(samples()[name])
        names = [argument.name for argument in self.op._schema.arguments]
        self.values = dict(zip(names, tree_map_only(Tensor, Tensor.clone, sample), strict=True))
        self.written = {a.name for a in self.op._schema.arguments if a.alias_info and a.alias_info.is_write}
        self.layouts = {}

    def places(self):
        """Where each tensor is: (its argument's name, the dict or list that holds it, its key there)."""
        for name, value in self.values.items():
            if isinstance(value, Tensor):
                yield name, self.values, name
            elif isinstance(value, list):
                yield from ((name, value, i) for i, item in enumerate(value) if isinstance(item, Tensor))

    def change_a_tensor(self, change):
        if places := list(self.places()):
            _, holder, key = self.random.choice(places)
            holder[key] = change(holder[key])


def resized(tensor, dim, size):
    if tensor.shape[dim] == 0 or tensor.numel() * size > 2_000_000 * tensor.shape[dim]:
        return tensor
    return tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])


def resize_everywhere(call):
    """Usually still valid: a size changes in all the tensors and shapes that have it."""
    sizes = {size for _, holder, key in call.places() for size in holder[key].shape}
    old, new = call.random.choice(sorted(sizes - {1}) or [1]), call.random.choice(SIZES)

    def resize(value):
        for dim, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
            value = resized(value, dim, new) if size == old else value
        return value

    call.values = tree_map(resize, call.values)
    if "shape" in call.values:
        call.values["shape"] = [new if size == old else size for size in call.values["shape"]]


def change_a_size(call):
    def change(tensor):
        if tensor.dim() == 0:
            return tensor[None]
        dim = call.random.randrange(tensor.dim())
        return resized(tensor, dim, max(0, tensor.shape[dim] + call.random.choice([-100, -2, -1, 1, 2, 16])))

    call.change_a_tensor(change)


def change_a_rank(call):
    changes = [lambda t: t[None], lambda t: t[..., None], Tensor.flatten, Tensor.squeeze]
    changes += [lambda t: t[0] if t.dim() and len(t) else t, lambda t: t.flatten()[0] if t.numel() else t]
    call.change_a_tensor(call.random.choice(changes))


def change_a_dtype(call):
    dtype = call.random.choice(call.floats * 3 + OTHER_DTYPES)
    call.change_a_tensor(lambda tensor: tensor.to(dtype) if tensor.dtype not in OTHER_DTYPES[-2:] else tensor)


def drop_or_swap(call):
    if places := list(call.places()):
        (_, holder, key), (_, other_holder, other_key) = call.random.choices(places, k=2)
        if call.random.random() < 0.5:
            holder[key], other_holder[other_key] = other_holder[other_key], holder[key]
        elif holder is call.values:
            holder[key] = None
        else:
            del holder[key:]


def change_an_index(call):
    for name in ("cu_seqlens", "slotmapping"):
        indices = call.values.get(name)
        if indices is not None and indices.numel() and indices.dtype in (torch.int32, torch.int64):
            indices.view(-1)[call.random.randrange(indices.numel())] = call.random.choice(INDICES)


def spoil_a_value(call):
    def spoil(tensor):
        if tensor.dtype in FLOATS and tensor.numel():
            tensor = tensor.contiguous()
            tensor.view(-1)[call.random.randrange(tensor.numel())] = call.random.choice([math.nan, 0.0])
        return tensor

    call.change_a_tensor(spoil)


def change_an_option(call):
    def change(value):
        if isinstance(value, bool):
            return not value
        if isinstance(value, int):
            return call.random.choice([-1, 0, 1, 2, 3, 4, 2**40])
        if isinstance(value, float):
            return call.random.choice([0.0, -1.0, 0.5, 1.0, 3.0])
        if isinstance(value, torch.dtype):
            return call.random.choice(call.floats + OTHER_DTYPES)
        if isinstance(value, list) and value and not isinstance(value[0], Tensor):
            return call.random.choice([value[1:], value * 2, [change(value[0]), *value[1:]]])
        return value

    name = call.random.choice(
        [name for name, value in call.values.items() if not isinstance(value, Tensor)] or [None]
    )
    if name is not None:
        call.values[name] = change(call.values[name])


def change_a_layout(call):
    if places := list(call.places()):
        name, _, key = call.random.choice(places)
        kinds = ["permuted", "gapped", "unaligned"] * 4 + ["expanded"] * 2 + ["meta", "sparse"]
        if name not in call.written:  # torch itself cannot write through a negated view for every schema
            kinds.append("negated")
        call.layouts[name, key] = call.random.choice(kinds)


HARMLESS = [resize_everywhere, change_a_layout, change_a_layout, spoil_a_value]
HARMFUL = [change_a_size, change_a_rank, change_a_dtype, drop_or_swap, change_an_index, change_an_option]


def lay_out(tensor, layout, device, choose):
    """Returns the tensor's values in that layout, and the bytes of the buffer around them."""
    order, strides, filled = list(range(tensor.dim()))[::-1], [0] * tensor.dim(), 1
    if layout == "permuted":
        choose.shuffle(order)
    for dim in order:
        strides[dim] = filled = filled * (choose.choice([1, 1, 2]) if layout == "gapped" else 1)
        filled = filled * max(1, tensor.shape[dim]) + (layout == "gapped" and choose.choice([0, 3]))
    buffer = torch.full(((filled + 2 * MARGIN) * tensor.itemsize,), 255, dtype=torch.uint8)
    geometry = tensor.shape, strides, MARGIN + (layout == "unaligned")
    buffer.view(tensor.dtype).as_strided(*geometry).copy_(tensor)
    if layout == "expanded" and tensor.dim():
        strides[choose.randrange(tensor.dim())] = 0
    buffer = buffer.to(device)
    view = buffer.view(tensor.dtype).as_strided(*geometry)
    if layout == "negated" and tensor.dtype in FLOATS and device == "cpu":
        view = view.neg_()._neg_view()
    elif layout == "meta":
        view = torch.empty_like(tensor, device="meta")
    elif layout == "sparse" and tensor.dtype in FLOATS and device == "cpu":
        view = view.to_sparse()
    return view, buffer


def keep_promises(call):
    """What an op's schema documents as the caller's duty, and does not check."""
    output = call.values.get("output")
    if call.values.get("causal") and output is not None and output.dim() >= 2 and output.dtype in FLOATS:
        call.values["output"] = output.masked_fill(portable.future_keys(output), 0)
        if call.layouts.get(("output", "output")) == "expanded":
            del call.layouts["output", "output"]


def assert_clear(error):
    """An error is clear if one of our checks raised it, or torch refused the call before it reached us."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/apex/" in frame.filename]
    assert isinstance(error, RuntimeError | ValueError), repr(error)
    assert not frames or frames[-1].line.startswith("raise"), repr(error)


def assert_agree(actual, expected, coarsest):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.cpu().double(), expected.double()
    largest = max(1.0, expected.nan_to_num(0, 0, 0).abs().max().item()) if expected.numel() else 1.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=coarsest * largest, equal_nan=True)


def fuzz(name, seed, device):
    """Make one call. Returns whether it was accepted."""
    call = Call(name, seed, device)
    for _ in range(call.random.randint(1, 3)):
        call.random.choice(HARMLESS * 2 + HARMFUL)(call)
    keep_promises(call)

    buffers = []
    for argument, holder, key in list(call.places()):
        holder[key], buffer = lay_out(holder[key], call.layouts.get((argument, key)), device, call.random)
        buffers.append(
            (holder[key] if argument in call.written else None, buffer, buffer.to("cpu", copy=True))
        )
    arguments = list(call.values.values())
    all_real = not any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(arguments))
    if all_real:
        twins = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), arguments)

    try:
        result, accepted = call.op(*arguments), True
    except Exception as error:
        assert_clear(error)
        accepted = False

    for written, buffer, before in buffers:
        changed = buffer.cpu() != before
        if accepted and written is not None and not written.is_meta and not written.is_sparse:
            elements = changed.view(-1, written.itemsize)
            geometry = (
                (*written.shape, written.itemsize),
                (*(s * written.itemsize for s in written.stride()), 1),
            )
            elements.as_strided(*geometry, written.storage_offset() * written.itemsize).fill_(False)
        assert not changed.any(), "a stray write" if accepted else "a write before the error"

    if accepted and all_real:
        try:
            with mock.patch.dict(_backends.by_device, {torch.device("cpu"): portable}):
                expected = call.op(*twins)
        except RuntimeError as error:  # a device skips a bad index, where the CPU raises
            assert device != "cpu" and ("cu_seqlens" in str(error) or "slotmapping" in str(error))
            return True
        pairs = zip(tree_leaves((result, arguments)), tree_leaves((expected, twins)), strict=True)
        tensors = [(actual, wanted) for actual, wanted in pairs if isinstance(wanted, Tensor)]
        precision = max(torch.finfo(t.dtype).eps if t.is_floating_point() else 0 for _, t in tensors)
        # In MLA, one flipped int8 code moves a whole token.
        tolerance = 0.05 if name == "mla_preprocess" else max(4 * precision, 1e-4)
        for actual, wanted in tensors:
            if actual.untyped_storage().data_ptr() not in read_only(buffers):
                assert_agree(actual, wanted, tolerance)
    return accepted


def read_only(buffers):
    return {buffer.data_ptr() for written, buffer, _ in buffers if written is None}


def fuzz_seeds(name, seeds, device):
    outcomes = collections.Counter()
    for seed in seeds:
        try:
            outcomes[fuzz(name, seed, device)] += 1
        except Exception as error:
            raise AssertionError(f"fuzz({name!r}, {seed}, {device!r})") from error
    assert outcomes[True] >= len(seeds) // 10 and outcomes[False], f"the calls are too one-sided: {outcomes}"


@pytest.mark.parametrize("name", OP_NAMES)
def test_a_few_calls(target, name):
    fuzz_seeds(name, range(40), target.device.type)


@pytest.mark.slow
@pytest.mark.parametrize("name", OP_NAMES)
def test_100_000_calls_in_all(target, name):
    fuzz_seeds(name, range(1000, 1000 + math.ceil(100_000 / len(OP_NAMES))), target.device.type)
