"""LayerNorm and RMSNorm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._backends import portable

from .launch import Launch, describe, kernel, planner
from .partial_sums import PartialSums, count_shares
from .rows import (
    Layout,
    as_rows,
    load_floats,
    multiple,
    pipeline_stages,
    row_start,
    row_tile,
    tile_rows,
    vector_size,
)

_SMALLEST_DIVISOR = tl.constexpr(portable.SMALLEST_DIVISOR)
# Backward keeps five floats a column: the input, the gradient, the weight and two sums.
_WIDEST_BACKWARD_BLOCK = 8192


@triton.jit
def _load_centered(pointers: tl.tensor, mask: tl.tensor, center: tl.tensor, RMS: tl.constexpr) -> tl.tensor:
    x = load_floats(pointers, mask)
    if not RMS:
        x = tl.where(mask, x - center, 0.0)
    return x


@triton.jit
def _load_affine(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A block of the weight and of the bias."""
    # Loaded for each row, a short weight lands in the threads that need it and skips shared memory.
    column = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    weight, bias = 1.0, -0.0
    if weight_ptr is not None:
        weight = load_floats(weight_ptr + start + column, column < width - start)
    if bias_ptr is not None:
        bias = load_floats(bias_ptr + start + column, column < width - start)
    return weight, bias


@kernel
def _norm(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    output_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    input_group: tl.tensor,
    input_group_stride: tl.tensor,
    input_stride: tl.tensor,
    eps: tl.tensor,
    RMS: tl.constexpr,
    RECENTER: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STREAMED: tl.constexpr,
    STAGES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    width = multiple(width, VECTOR)
    row, column = tile_rows(tl.program_id(0), rows, ROWS), tl.arange(0, BLOCK)[None, :]
    input_ptr += row_start(row, input_group, input_group_stride, input_stride, VECTOR)
    output_ptr += row.to(tl.int64) * width
    inside = (row < rows) & (column < width)

    # Moments are taken about the first block's mean, so that a large mean cannot swamp the variance.
    x = load_floats(input_ptr + column, inside)
    center = tl.zeros((ROWS, 1), tl.float32)
    if not RMS:
        center = tl.div_rn(tl.sum(x, 1)[:, None], tl.minimum(width, BLOCK).to(tl.float32))
        x = tl.where(inside, x - center, 0.0)
    sums, squares = x, x * x
    if STREAMED:
        for start in tl.range(BLOCK, width.to(tl.int64), BLOCK, num_stages=STAGES):
            more = _load_centered(input_ptr + start + column, column < width - start, center, RMS)
            sums += more
            squares += more * more

    variance = tl.sum(squares, 1)[:, None] / width
    shift = 0.0
    if RECENTER:
        shift = tl.sum(sums, 1)[:, None] / width
        variance -= shift * shift
        variance = tl.where(variance < 0, 0.0, variance)  # tl.maximum would drop a NaN
    rstd = tl.rsqrt(variance + eps)

    if STREAMED:
        for start in tl.range(0, width.to(tl.int64), BLOCK, num_stages=STAGES):
            within = column < width - start
            more = _load_centered(input_ptr + start + column, within, center, RMS)
            weight, bias = _load_affine(weight_ptr, bias_ptr, start, width, ROWS, BLOCK)
            tl.store(output_ptr + start + column, (more - shift) * rstd * weight + bias, mask=within)
    else:
        weight, bias = _load_affine(weight_ptr, bias_ptr, 0, width, ROWS, BLOCK)
        tl.store(output_ptr + column, (x - shift) * rstd * weight + bias, mask=inside)
    tl.store(stats_ptr + row, rstd, mask=row < rows)
    if not RMS:
        tl.store(stats_ptr + rows + row, center + shift, mask=row < rows)


@planner
def _plan(
    device: torch.device, itemsize: int, rows: int, width: int, layout: Layout, eps: float, rms: bool
) -> Launch:
    tile = row_tile(width)
    return Launch(
        _norm,
        device,
        programs=triton.cdiv(rows, tile.rows),
        threads=tile.threads,
        rows=rows,
        width=width,
        **layout.arguments("input"),
        eps=float(eps),
        RMS=rms,
        # Up to 2^13 nearly equal 16-bit values add up exactly, so their mean needs no correction.
        RECENTER=not rms and (itemsize > 2 or width > 2**13),
        ROWS=tile.rows,
        BLOCK=tile.block,
        STREAMED=width > tile.block,
        STAGES=pipeline_stages(describe(device), tile.block * (itemsize + 8)) if width > tile.block else 1,
        VECTOR=vector_size(itemsize, width, layout.group_stride, layout.stride),
    )


def _contiguous(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    input, layout = as_rows(input, len(shape))
    width = math.prod(shape)
    rows = input.numel() // width
    output = torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)
    stats = input.new_empty((1 if rms else 2, rows), dtype=torch.float32)
    launch = _plan(input.device, input.itemsize, rows, width, layout, eps, rms)
    launch(input, _contiguous(weight), _contiguous(bias), output, stats)
    return output, stats


@triton.jit
def _load_normalized(
    pointers: tl.tensor,
    inside: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    SAVED_OUTPUT: tl.constexpr,
) -> tl.tensor:
    if SAVED_OUTPUT:
        divisor = tl.where(tl.abs(weight) < _SMALLEST_DIVISOR, _SMALLEST_DIVISOR, weight)
        normalized = (load_floats(pointers, inside) - bias) * (1 / divisor)
    else:
        normalized = (load_floats(pointers, inside) - mean) * rstd
    return normalized


@triton.jit
def _load_stats(stats_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, RMS: tl.constexpr) -> tl.tensor:
    rstd = load_floats(stats_ptr + row, row < rows)
    mean = 0.0
    if not RMS:
        mean = load_floats(stats_ptr + rows + row, row < rows)
    return mean, rstd


@kernel
def _norm_backward_sums(
    grad_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    grad_group: tl.tensor,
    grad_group_stride: tl.tensor,
    grad_stride: tl.tensor,
    saved_group: tl.tensor,
    saved_group_stride: tl.tensor,
    saved_stride: tl.tensor,
    RMS: tl.constexpr,
    SAVED_OUTPUT: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """The two sums over a row that its gradient needs, for rows that several programs share."""
    width = multiple(width, VECTOR)
    row, column = tile_rows(tl.program_id(0), rows, 1), tl.arange(0, BLOCK)[None, :]
    grad_ptr += row_start(row, grad_group, grad_group_stride, grad_stride, VECTOR)
    saved_ptr += row_start(row, saved_group, saved_group_stride, saved_stride, VECTOR)
    mean, rstd = _load_stats(stats_ptr, row, rows, RMS)
    products, sums = tl.zeros((1, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    for start in range(0, width.to(tl.int64), BLOCK):
        weight, bias = _load_affine(weight_ptr, bias_ptr, start, width, 1, BLOCK)
        inside = column < width - start
        scaled = load_floats(grad_ptr + start + column, inside) * weight
        saved = saved_ptr + start + column
        products += scaled * _load_normalized(saved, inside, mean, rstd, weight, bias, SAVED_OUTPUT)
        sums += scaled
    tl.store(sums_ptr + row, tl.sum(products, 1)[:, None])
    if not RMS:
        tl.store(sums_ptr + rows + row, tl.sum(sums, 1)[:, None])


@kernel
def _norm_backward(
    grad_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    grad_input_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    grad_group: tl.tensor,
    grad_group_stride: tl.tensor,
    grad_stride: tl.tensor,
    saved_group: tl.tensor,
    saved_group_stride: tl.tensor,
    saved_stride: tl.tensor,
    shares: tl.tensor,
    RMS: tl.constexpr,
    SAVED_OUTPUT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRED: tl.constexpr,
    STAGES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program keeps one block of columns, and walks every `shares`-th tile of rows.

    Each row needs two sums over all its columns. If it has two blocks (PAIRED), a program reads the other
    one for them, at about the time its partner does, so once from memory and once from the cache.
    If it has more, they come from `sums_ptr`.
    """
    width = multiple(width, VECTOR)
    blocks = tl.num_programs(0) // shares
    share, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    column = tl.arange(0, BLOCK)[None, :]
    start = block.to(width.dtype) * BLOCK
    weight, bias = _load_affine(weight_ptr, bias_ptr, start, width, ROWS, BLOCK)
    if PAIRED:
        other = BLOCK - start
        other_weight, other_bias = _load_affine(weight_ptr, bias_ptr, other, width, ROWS, BLOCK)
    grad_weight, grad_bias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)

    for tile in tl.range(share, (rows - 1) // ROWS + 1, shares, num_stages=STAGES):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        grad_row = grad_ptr + row_start(row, grad_group, grad_group_stride, grad_stride, VECTOR)
        saved_row = saved_ptr + row_start(row, saved_group, saved_group_stride, saved_stride, VECTOR)
        mean, rstd = _load_stats(stats_ptr, row, rows, RMS)
        inside = (row < rows) & (column < width - start)
        grad = load_floats(grad_row + start + column, inside)
        normalized = _load_normalized(
            saved_row + start + column, inside, mean, rstd, weight, bias, SAVED_OUTPUT
        )
        grad_weight += grad * normalized
        grad_bias += grad
        scaled = grad * weight

        if sums_ptr is None:
            products, sums = scaled * normalized, scaled
            if PAIRED:
                within = (row < rows) & (column < width - other)
                more = load_floats(grad_row + other + column, within) * other_weight
                sums += more
                products += more * _load_normalized(
                    saved_row + other + column, within, mean, rstd, other_weight, other_bias, SAVED_OUTPUT
                )
            product, total = tl.sum(products, 1)[:, None], tl.sum(sums, 1)[:, None]
        else:
            total, product = _load_stats(sums_ptr, row, rows, RMS)
        scaled -= normalized * (product / width)
        if not RMS:
            scaled -= total / width
        tl.store(grad_input_ptr + row.to(tl.int64) * width + start + column, scaled * rstd, mask=inside)

    at = share.to(tl.int64) * width + start + column
    if grad_weight_ptr is not None:
        tl.store(grad_weight_ptr + at, tl.sum(grad_weight, 0)[None, :], mask=column < width - start)
    if grad_bias_ptr is not None:
        tl.store(grad_bias_ptr + at, tl.sum(grad_bias, 0)[None, :], mask=column < width - start)


@planner
def _plan_backward(
    device: torch.device,
    itemsizes: tuple[int, int],
    rows: int,
    width: int,
    grad: Layout,
    saved: Layout,
    rms: bool,
    saved_output: bool,
) -> tuple[Launch | None, Launch, PartialSums]:
    gpu = describe(device)
    block = min(triton.next_power_of_2(width), _WIDEST_BACKWARD_BLOCK)
    vector = vector_size(min(itemsizes), width, *grad[1:], *saved[1:])
    paired = block < width <= 2 * block and vector > 1 and not saved_output  # or the registers run out
    split = width > block and not paired
    if split:
        block = 2048
    size = max(block, 2048)
    resident = min(3, _WIDEST_BACKWARD_BLOCK // size)
    blocks = triton.cdiv(width, block)
    shares = count_shares(triton.cdiv(rows, size // block), gpu.processors * resident // blocks)
    common: dict[str, Any] = {
        "rows": rows,
        "width": width,
        **grad.arguments("grad"),
        **saved.arguments("saved"),
        "RMS": rms,
        "SAVED_OUTPUT": saved_output,
        "BLOCK": block,
        "VECTOR": vector,
    }
    launch = Launch(
        _norm_backward,
        device,
        programs=shares * blocks,
        # Where registers are short, fewer threads spend fewer of them on addresses.
        threads=size // (32 if paired or (saved_output and rms and size > 2048) else 16),
        resident=resident,
        shares=shares,
        ROWS=size // block,
        PAIRED=paired,
        STAGES=pipeline_stages(gpu, size * sum(itemsizes) * (2 if paired else 1), resident),
        **common,
    )
    row_sums = Launch(_norm_backward_sums, device, programs=rows, threads=256, **common) if split else None
    return row_sums, launch, PartialSums(device, shares, width)


def norm_backward(
    grad: Tensor,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    rms: bool,
    saved_output: bool,
    input_dtype: torch.dtype,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (grad, grad_layout), (saved, saved_layout) = as_rows(grad, len(shape)), as_rows(saved, len(shape))
    itemsizes, rows = (grad.itemsize, saved.itemsize), stats.shape[1]
    row_sums, launch, partial_sums = _plan_backward(
        grad.device, itemsizes, rows, math.prod(shape), grad_layout, saved_layout, rms, saved_output
    )
    grad_input = torch.empty_like(grad, dtype=input_dtype, memory_format=torch.contiguous_format)
    grad_weight = weight.new_empty(shape) if wanted[0] and weight is not None else None
    grad_bias = bias.new_empty(shape) if wanted[1] and bias is not None else None

    inputs = grad, saved, stats.contiguous(), _contiguous(weight), _contiguous(bias if saved_output else None)
    sums = None
    if row_sums is not None:
        row_sums(*inputs, sums := stats.new_empty(stats.shape))
    buffers = partial_sums.buffer(grad_weight), partial_sums.buffer(grad_bias)
    launch(*inputs, sums, grad_input, *buffers)
    partial_sums.finish(buffers, (grad_weight, grad_bias))
    return grad_input, grad_weight, grad_bias
