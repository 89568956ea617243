"""Norms and scaling of lists of tensors."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from .launch import kernel
from .rows import load_floats
from .tensor_list import Table, block_at, chunk_start, find_chunk, number

BLOCK = tl.constexpr(4096)  # with one list to read, a thread needs several loads in flight


@kernel
def _sum_squares(table_ptr: tl.tensor, sums_ptr: tl.tensor, rows: tl.tensor, INPUT: tl.constexpr) -> None:
    row, begin, count, narrow = find_chunk(table_ptr, rows)
    for NARROW in tl.static_range(2):
        if narrow == NARROW:
            input = chunk_start(table_ptr + row, rows, begin, 0, INPUT, NARROW)
            squares = tl.zeros([BLOCK], tl.float32)
            for start in range(0, count, BLOCK):
                at, inside = block_at(start, count, BLOCK, NARROW)
                x = load_floats(input + at, inside)
                squares += x * x
            tl.store(sums_ptr + tl.program_id(0), tl.sum(squares))


def multi_tensor_l2norm(tensors: Sequence[Tensor]) -> Tensor:
    table = Table(INPUT=tensors)
    table.launch(_sum_squares, sums := table.per_chunk())
    return table.norms(sums)


@kernel
def _scale(
    table_ptr: tl.tensor,
    flags_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    INPUT: tl.constexpr,
    OUTPUT: tl.constexpr,
) -> None:
    row, begin, count, narrow = find_chunk(table_ptr, rows)
    factor = number(factor_ptr, factor)
    for NARROW in tl.static_range(2):
        if narrow == NARROW:
            input = chunk_start(table_ptr + row, rows, begin, 0, INPUT, NARROW)
            output = chunk_start(table_ptr + row, rows, begin, 1, OUTPUT, NARROW)
            flags = tl.zeros([BLOCK], tl.float32)
            for start in range(0, count, BLOCK):
                at, inside = block_at(start, count, BLOCK, NARROW)
                x = load_floats(input + at, inside)
                flags = tl.where(tl.abs(x) < float("inf"), flags, 1.0)
                tl.store(output + at, x * factor, mask=inside)
            if flags_ptr is not None:
                tl.store(flags_ptr + tl.program_id(0), tl.max(flags))


def multi_tensor_scale(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    overflow: Tensor | None,
    device_factor: Tensor | None,
    factor: float,
) -> None:
    table = Table(INPUT=inputs, OUTPUT=outputs)
    if overflow is None:
        table.launch(_scale, None, device_factor, floats=[factor])
    else:
        table.launch(_scale, flags := table.per_chunk(), device_factor, floats=[factor])
        overflow.masked_fill_(flags.any(), 1)
