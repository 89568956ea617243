"""Launching kernels: on the right device and stream, with few compilations and little host time."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

MAX_PROGRAMS = 2**31 - 1
_CUDA_REGISTERS = 65536  # per processor
TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

# Decorates a function from a device, sizes, strides and options to a `Launch`.
planner = functools.lru_cache(maxsize=1024)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that takes pointers named `*_ptr`, then scalars, then constants.

    Triton would compile anew whenever an integer is 1 or a multiple of 16. Here no scalar is
    specialised, and a kernel is told through a constant what its sizes are multiples of.
    """
    scalars = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if not name.endswith("_ptr") and parameter.annotation is not tl.constexpr
    ]
    return triton.jit(function, do_not_specialize=scalars)


class Gpu(NamedTuple):
    """What the launch rules know of a device."""

    vendor: str
    processors: int
    warp_size: int
    shared_bytes: int  # that one program may use


INTERPRETER = Gpu("interpreter", processors=2, warp_size=32, shared_bytes=227 * 1024)


@functools.cache
def describe(device: torch.device) -> Gpu:
    if not isinstance(tl.cdiv, triton.JITFunction):  # TRITON_INTERPRET=1
        return INTERPRETER
    if device.type == "cpu":
        raise RuntimeError("the triton back end got cpu tensors, which it takes only with TRITON_INTERPRET=1")
    with torch.cuda.device(-1 if device.index is None else device.index):
        target = driver.active.get_current_target()
    properties = driver.active.utils.get_device_properties(device.index)
    return Gpu(
        target.backend, properties["multiprocessor_count"], target.warp_size, properties["max_shared_mem"]
    )


class Launch:
    """A kernel with everything settled but its tensors.

    `arguments` are the kernel's scalars and constants by name, and any of Triton's compile options.
    `resident` programs must fit on a processor together, or a grid sized for that would run in two waves.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        programs: int,
        threads: int,
        resident: int = 1,
        **arguments: Any,
    ) -> None:
        if programs > MAX_PROGRAMS:
            raise RuntimeError(f"the input needs {programs} GPU programs, but the limit is {MAX_PROGRAMS}")
        gpu = describe(device)
        self._kernel, self._grid, self._device_index = kernel, (programs, 1, 1), device.index
        self._arguments = tuple(arguments.pop(name) for name in kernel.arg_names if name in arguments)
        self._options = {"num_warps": max(1, threads // gpu.warp_size), "enable_fp_fusion": True, **arguments}
        if resident > 1 and gpu.vendor == "cuda":
            self._options["maxnreg"] = min(255, _CUDA_REGISTERS // (resident * threads) // 8 * 8)
        # Other builds pass a compiled kernel other arguments, or specialise it on more than we check.
        self._skips_lookup = gpu.vendor == "cuda" and (3, 3) <= TRITON_VERSION <= (3, 9)
        self._compiled: dict[tuple[Any, ...], tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def __call__(self, *tensors: Tensor | None, floats: tuple[float, ...] = ()) -> None:
        """Queue the kernel on the current stream. `floats` are its first scalars, if they vary by call."""
        index = self._device_index
        if index is not None and index != driver.active.get_current_device():
            with torch.cuda.device(index):
                return self(*tensors, floats=floats)

        # Triton takes longer to look up a compiled kernel than to launch it. With the rest settled, only
        # the tensors' dtypes and alignment can call for another.
        addresses: list[int | None] = []
        kinds: list[Any] = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                kinds.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                kinds.append((tensor.dtype, not address % 16))
        key = tuple(kinds)
        if found := self._compiled.get(key):
            run, handles = found
            stream = driver.active.get_current_stream(index)
            return run(*self._grid, stream, *handles, *addresses, *floats, *self._arguments)
        compiled = self._kernel[self._grid](*tensors, *map(float, floats), *self._arguments, **self._options)
        if self._skips_lookup:
            no_hooks = None, None, None  # for Triton's own profiler, which thus sees only first launches
            self._compiled[key] = compiled.run, (compiled.function, compiled.packed_metadata, *no_hooks)
        return None
