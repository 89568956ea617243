"""Finds out, at little cost, whether a kernel can take a list of tensors as flat memory.

Reading one attribute of a small tensor costs as much as its arithmetic, and a list needs eight. But training
brings lists of the same shapes at every step, so torch.compile's guards recognise them, in one C++ loop.
"""

import functools
from collections import deque
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops.op import PLAIN_TYPES

_KERNEL_DTYPES = torch.float32, torch.bfloat16, torch.float16

device_of, dtype_of = attrgetter("device"), attrgetter("dtype")


class Uniform(list[Tensor]):
    """What `as_uniform` has just passed, so that the next ops need not look again."""

    extents: list[Hashable]
    sizes: list[int]


def are_plain_types(tensors: Sequence[Tensor]) -> bool:
    return type(tensors) is Uniform or PLAIN_TYPES.issuperset(map(type, tensors))


@functools.lru_cache(maxsize=1024)
def _memory_order(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The dimensions longer than 1, innermost first; None if the tensor has gaps or overlaps."""
    order = sorted((dim for dim, size in enumerate(shape) if size > 1), key=strides.__getitem__)
    filled = 1
    for dim in order:
        if strides[dim] != filled:
            return None
        filled *= shape[dim]
    return tuple(order)


def extent(tensor: Tensor) -> Hashable | None:
    """Equal for tensors whose elements pair up in memory. None if that memory is not just their values."""
    if tensor.layout is not torch.strided or tensor.is_neg() or tensor._is_zerotensor():
        return None
    if tensor.is_contiguous():
        return tensor.numel()
    order = _memory_order(tensor.shape, tensor.stride())
    return None if order is None else (tensor.shape, order)


class _Verdict(NamedTuple):
    guards: Any  # pass tensors of the same types, dispatch keys, devices, dtypes, shapes and strides
    extents: list[Hashable] | None
    sizes: list[int]


def _examine(tensors: Sequence[Tensor]) -> _Verdict:
    extents = list(map(extent, tensors))
    kinds = set(zip(map(device_of, tensors), map(dtype_of, tensors), strict=True))
    is_uniform = len(kinds) == 1 and tensors[0].dtype in _KERNEL_DTYPES and None not in extents
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return _Verdict(guards, extents if is_uniform else None, list(map(Tensor.numel, tensors)))


@functools.lru_cache(maxsize=256)
def _last_verdict(count: int, *traits: Hashable) -> list[_Verdict | None]:
    """A slot for lists that look alike at a glance. Sharing one costs time, and nothing else."""
    return [None]


def as_uniform(tensors: Sequence[Tensor]) -> Uniform | None:
    """These plain tensors, if all have an `extent`, one device, and one dtype that kernels take."""
    if type(tensors) is Uniform:
        return tensors
    try:
        deque(map(Tensor.stride, tensors), maxlen=0)
    except RuntimeError:  # nested and compressed sparse tensors, on which a guard would abort the process
        return None
    first = tensors[0]
    slot = _last_verdict(len(tensors), type(first), first.device, first.dtype, first.shape, tensors[-1].shape)
    verdict = slot[0]
    if verdict is None or not verdict.guards.check(*tensors):
        verdict = slot[0] = _examine(tensors)
    if verdict.extents is None:
        return None
    uniform = Uniform(tensors)
    uniform.extents, uniform.sizes = verdict.extents, verdict.sizes
    return uniform
