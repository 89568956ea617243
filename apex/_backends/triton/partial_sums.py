"""Sums over rows without atomics, and so with the same bits on every run.

Each program of a backward kernel writes its share as one float32 row; a second kernel adds those up.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, kernel
from .rows import load_floats, multiple, vector_size


def count_shares(tiles: int, most: int) -> int:
    """How many programs should share `tiles`: equally many each, and enough to outweigh their sums."""
    return triton.cdiv(tiles, max(4, triton.cdiv(tiles, max(most, 1))))


@triton.jit
def _sum_columns(
    partial_ptr: tl.tensor,
    total_ptr: tl.tensor,
    shares: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, shares, ROWS):
        share = first + tl.arange(0, ROWS)[:, None]
        inside = (share < shares) & (column < width)[None, :]
        total += load_floats(partial_ptr + share.to(tl.int64) * width + column[None, :], inside)
    tl.store(total_ptr + column, tl.sum(total, 0), mask=column < width)


@kernel
def _sum_partials(
    first_partial_ptr: tl.tensor,
    second_partial_ptr: tl.tensor,
    first_total_ptr: tl.tensor,
    second_total_ptr: tl.tensor,
    shares: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    width = multiple(width, VECTOR)
    if first_total_ptr is not None:
        _sum_columns(first_partial_ptr, first_total_ptr, shares, width, ROWS, BLOCK)
    if second_total_ptr is not None:
        _sum_columns(second_partial_ptr, second_total_ptr, shares, width, ROWS, BLOCK)


class PartialSums:
    """The buffers and the closing launch for one or two totals of `width` columns."""

    def __init__(self, device: torch.device, shares: int, width: int) -> None:
        self._shares, self._width = shares, width
        # Narrow blocks spread the columns over the processors; tall tiles keep the loop short.
        block = 8 if width <= 1024 else 32
        self._launch = Launch(
            _sum_partials,
            device,
            programs=triton.cdiv(width, block),
            threads=256,
            shares=shares,
            width=width,
            ROWS=8192 // block,
            BLOCK=block,
            VECTOR=vector_size(4, width),
        )

    def buffer(self, total: Tensor | None) -> Tensor | None:
        """Where the programs write their shares of `total`. A lone program writes the total itself."""
        if total is None or self._shares == 1:
            return total
        return total.new_empty((self._shares, self._width), dtype=torch.float32)

    def finish(
        self, buffers: tuple[Tensor | None, Tensor | None], totals: tuple[Tensor | None, Tensor | None]
    ) -> None:
        if buffers[0] is not totals[0] or buffers[1] is not totals[1]:
            self._launch(*buffers, *totals)
