"""Tensors as rows: where each row starts, and how rows are dealt out to programs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import Gpu, planner

# The registers of a processor hold 2^16 floats, and a kernel needs half of them for other things.
ON_CHIP_FLOATS = 32768
STREAMED_BLOCK = 8192


class Layout(NamedTuple):
    """Rows in groups of `group`, like the heads of a token; or, if that is None, evenly spaced."""

    group: int | None
    group_stride: int
    stride: int

    def arguments(self, name: str) -> dict[str, Any]:
        return {f"{name}_{field}": value for field, value in self._asdict().items()}


def merge_dimensions(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs that walk the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return merged


def find_layout(shape: Sequence[int], strides: Sequence[int]) -> Layout | None:
    match merge_dimensions(shape, strides):
        case []:
            return Layout(None, 0, 0)
        case [(_, stride)]:
            return Layout(None, 0, stride)
        case [(_, group_stride), (group, stride)]:
            return Layout(group, group_stride, stride)
    return None


@planner
def _row_layout(shape: Sequence[int], strides: Sequence[int], dims: int) -> Layout | None:
    if merge_dimensions(shape[-dims:], strides[-dims:]) not in ([], [(math.prod(shape[-dims:]), 1)]):
        return None
    return find_layout(shape[:-dims], strides[:-dims])


def as_rows(tensor: Tensor, dims: int = 1) -> tuple[Tensor, Layout]:
    """The tensor as dense rows that span its last `dims` dimensions; a copy only where no `Layout` fits."""
    layout = _row_layout(tensor.shape, tensor.stride(), dims)
    return as_rows(tensor.contiguous(), dims) if layout is None else (tensor, layout)


def vector_size(itemsize: int, *sizes: int) -> int:
    """How many elements one load can take: up to 16 bytes of them, and a divisor of all `sizes`."""
    return math.gcd(16 // itemsize, *sizes)


class Tile(NamedTuple):
    """What a program holds at a time: `block` columns of `rows` rows."""

    rows: int
    block: int
    threads: int


def row_tile(width: int, widest: int = ON_CHIP_FLOATS) -> Tile:
    """Short rows share a program; rows wider than `widest` are streamed in blocks.

    A thread takes 16 to 32 elements, so that it has several loads in flight.
    """
    if width > widest:
        return Tile(1, STREAMED_BLOCK, 512)
    block = triton.next_power_of_2(width)
    if 512 <= block <= 1024:  # within one warp, a row's sums need no barriers and fewer shuffles
        return Tile(1024 // block, block, 32)
    size = max(block, 2048)
    return Tile(size // block, block, size // (16 if size <= 4096 else 32))


def pipeline_stages(gpu: Gpu, bytes_per_step: int, resident: int = 1) -> int:
    """The depth of a loop's pipeline: up to three steps are fetched ahead, as shared memory allows."""
    reserved = 8192  # for reductions and layout changes
    return 1 + min(3, max(0, gpu.shared_bytes // resident - reserved) // bytes_per_step)


@triton.jit
def multiple(size: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`size` itself, in a form that shows the compiler it is a multiple of VECTOR."""
    return size // VECTOR * VECTOR


@triton.jit
def tile_rows(tile: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A tile's row numbers as a column. They are 64-bit only if `rows` is, as they may get divided."""
    return tile.to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def row_start(
    row: tl.tensor, group: tl.tensor, group_stride: tl.tensor, stride: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    """The 64-bit offset of each row in a `Layout`."""
    if group is None:
        start = row.to(tl.int64) * multiple(stride, VECTOR)
    else:
        start = (row // group).to(tl.int64) * multiple(group_stride, VECTOR)
        start += (row % group).to(tl.int64) * multiple(stride, VECTOR)
    return start


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
