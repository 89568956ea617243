"""Scaled, masked softmax. Scores that causality hides are never read."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, describe, kernel, planner
from .rows import (
    ON_CHIP_FLOATS,
    Layout,
    as_rows,
    find_layout,
    load_floats,
    multiple,
    pipeline_stages,
    row_start,
    row_tile,
    tile_rows,
    vector_size,
)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` would spend three more instructions on results below 2^-126."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _keys_seen(
    row: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    CAUSAL: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """How many keys each row sees, and how many to read: whole vectors, so that loads stay wide."""
    seen = tl.where(row < rows, keys, 0)
    read = seen
    if CAUSAL:
        seen = tl.maximum(seen - (queries - 1 - row % queries), 0)
        read = seen + (VECTOR - 1)
    return seen, multiple(read, VECTOR)


@triton.jit
def _load_scores(
    input_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    mask_start: tl.tensor,
    key: tl.tensor,
    seen: tl.tensor,
    read: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    scores = load_floats(input_ptr + key, key < read) * scale
    visible = key < seen
    if mask_ptr is not None:
        visible &= tl.load(mask_ptr + mask_start + key, mask=key < read, other=0) == 0
    return tl.where(visible, scores, float("-inf")), visible


@kernel
def _softmax(
    input_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    output_ptr: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    input_group: tl.tensor,
    input_group_stride: tl.tensor,
    input_stride: tl.tensor,
    mask_group: tl.tensor,
    mask_group_stride: tl.tensor,
    mask_stride: tl.tensor,
    mask_query_stride: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STREAMED: tl.constexpr,
    STAGES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    keys = multiple(keys, VECTOR)
    row, key = tile_rows(tl.program_id(0), rows, ROWS), tl.arange(0, BLOCK)[None, :]
    input_ptr += row_start(row, input_group, input_group_stride, input_stride, VECTOR)
    output_ptr += row.to(tl.int64) * keys
    mask_start = row_start(row // queries, mask_group, mask_group_stride, mask_stride, VECTOR)
    mask_start += row_start(row % queries, None, 0, mask_query_stride, VECTOR)
    seen, read = _keys_seen(row, rows, queries, keys, CAUSAL, VECTOR)

    if STREAMED:
        peak, total = tl.full((1, 1), float("-inf"), tl.float32), tl.zeros((1, BLOCK), tl.float32)
        for start in tl.range(0, keys.to(tl.int64), BLOCK, num_stages=STAGES):
            scores, visible = _load_scores(
                input_ptr + start, mask_ptr, mask_start + start, key, seen - start, read - start, scale
            )
            higher = tl.maximum(peak, tl.max(scores, 1)[:, None])
            base = tl.where(higher == float("-inf"), 0.0, higher)  # a later block may yet show a key
            total = total * _exp(peak - base) + _exp(scores - base)
            peak = higher
        factor, pending, end = 1 / tl.sum(total, 1)[:, None], row < rows, keys
    else:
        scores, visible = _load_scores(input_ptr, mask_ptr, mask_start, key, seen, read, scale)
        peak = tl.max(scores, 1)[:, None]
        weights = _exp(scores - peak)
        factor = 1 / tl.sum(weights, 1)[:, None]
        pending = (row < rows) & (factor != factor)
        tl.store(output_ptr + key, weights * factor, mask=(row < rows) & ~pending & (key < keys))
        end = keys * tl.max(pending.to(tl.int32))

    # A row that fits on chip is read again only if it came to NaN, as a fully hidden one does, to find the
    # keys that must be 0 all the same. Remembering them would slow every other row.
    for start in tl.range(0, end.to(tl.int64), BLOCK, num_stages=STAGES):
        scores, visible = _load_scores(
            input_ptr + start, mask_ptr, mask_start + start, key, seen - start, read - start, scale
        )
        output = tl.where(visible, _exp(scores - peak) * factor, 0.0)
        tl.store(output_ptr + start + key, output, mask=pending & (key < keys - start))


def _row_settings(
    device: torch.device, shape: torch.Size, scale: float, causal: bool, widest: int, bytes_per_key: int
) -> dict[str, Any]:
    keys = shape[-1]
    rows, tile = shape.numel() // keys, row_tile(keys, widest)
    streamed = keys > tile.block
    return {
        "programs": triton.cdiv(rows, tile.rows),
        "threads": tile.threads,
        "rows": rows,
        "queries": shape[-2],
        "keys": keys,
        "scale": float(scale),
        "CAUSAL": causal,
        "ROWS": tile.rows,
        "BLOCK": tile.block,
        "STREAMED": streamed,
        "STAGES": pipeline_stages(describe(device), tile.block * bytes_per_key) if streamed else 1,
    }


@planner
def _mask_layout(
    shape: torch.Size, mask_shape: Sequence[int], strides: Sequence[int]
) -> tuple[Layout, int] | None:
    """Where the mask of each matrix of scores starts, and the stride between its queries."""
    broadcast = [0] * (len(shape) - len(strides))
    broadcast += [stride if size > 1 else 0 for size, stride in zip(mask_shape, strides, strict=True)]
    matrices = find_layout(shape[:-2], broadcast[:-2])
    return None if matrices is None or (shape[-1] > 1 and broadcast[-1] != 1) else (matrices, broadcast[-2])


def _readable_mask(mask: Tensor, shape: torch.Size) -> tuple[Tensor, tuple[Layout, int]]:
    if layout := _mask_layout(shape, mask.shape, mask.stride()):
        return mask, layout
    dense_rows = mask.expand(*mask.shape[:-1], shape[-1]).contiguous()
    if layout := _mask_layout(shape, dense_rows.shape, dense_rows.stride()):
        return dense_rows, layout
    return _readable_mask(mask.expand(shape).contiguous(), shape)


@planner
def _plan(
    device: torch.device,
    itemsize: int,
    shape: torch.Size,
    layout: Layout,
    mask_layout: tuple[Layout, int],
    scale: float,
    causal: bool,
) -> Launch:
    matrices, query_stride = mask_layout
    return Launch(
        _softmax,
        device,
        **_row_settings(device, shape, scale, causal, ON_CHIP_FLOATS, itemsize + 1),
        **layout.arguments("input"),
        **matrices.arguments("mask"),
        mask_query_stride=query_stride,
        VECTOR=vector_size(itemsize, shape[-1], *layout[1:], *matrices[1:], query_stride),
        # Fused, `input * scale - peak` is not 0 at the peak, and overflows exp for huge scores.
        enable_fp_fusion=False,
    )


_NO_MASK = Layout(None, 0, 0), 0


def softmax(input: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    (input, layout), shape, mask_layout = as_rows(input), input.shape, _NO_MASK
    if mask is not None:
        mask, mask_layout = _readable_mask(mask, shape)
    output = torch.empty_like(input, memory_format=torch.contiguous_format)
    _plan(input.device, input.itemsize, shape, layout, mask_layout, scale, causal)(input, mask, output)
    return output


@triton.jit
def _load_products(grad_ptr: tl.tensor, output_ptr: tl.tensor, key: tl.tensor, read: tl.tensor) -> tl.tensor:
    output, grad = load_floats(output_ptr + key, key < read), load_floats(grad_ptr + key, key < read)
    return output, tl.where(output == 0, 0.0, output * grad)


@triton.jit
def _input_gradient(output: tl.tensor, products: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(output == 0, 0.0, (products - output * total) * scale)


@kernel
def _softmax_backward(
    grad_ptr: tl.tensor,
    output_ptr: tl.tensor,
    grad_input_ptr: tl.tensor,
    rows: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    grad_group: tl.tensor,
    grad_group_stride: tl.tensor,
    grad_stride: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STREAMED: tl.constexpr,
    STAGES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    keys = multiple(keys, VECTOR)
    row, key = tile_rows(tl.program_id(0), rows, ROWS), tl.arange(0, BLOCK)[None, :]
    grad_ptr += row_start(row, grad_group, grad_group_stride, grad_stride, VECTOR)
    output_ptr += row.to(tl.int64) * keys
    grad_input_ptr += row.to(tl.int64) * keys
    _, read = _keys_seen(row, rows, queries, keys, CAUSAL, VECTOR)

    if STREAMED:
        sums = tl.zeros((1, BLOCK), tl.float32)
        for start in tl.range(0, keys.to(tl.int64), BLOCK, num_stages=STAGES):
            output, products = _load_products(grad_ptr + start, output_ptr + start, key, read - start)
            sums += products
        total = tl.sum(sums, 1)[:, None]
        for start in tl.range(0, keys.to(tl.int64), BLOCK, num_stages=STAGES):
            output, products = _load_products(grad_ptr + start, output_ptr + start, key, read - start)
            gradient = _input_gradient(output, products, total, scale)
            tl.store(grad_input_ptr + start + key, gradient, mask=key < keys - start)
    else:
        output, products = _load_products(grad_ptr, output_ptr, key, read)
        gradient = _input_gradient(output, products, tl.sum(products, 1)[:, None], scale)
        tl.store(grad_input_ptr + key, gradient, mask=(row < rows) & (key < keys))


@planner
def _plan_backward(
    device: torch.device, itemsize: int, shape: torch.Size, layout: Layout, scale: float, causal: bool
) -> Launch:
    return Launch(
        _softmax_backward,
        device,
        **_row_settings(device, shape, scale, causal, ON_CHIP_FLOATS // 2, 2 * itemsize),
        **layout.arguments("grad"),
        VECTOR=vector_size(itemsize, shape[-1], *layout[1:]),
    )


def softmax_backward(grad: Tensor, output: Tensor, scale: float, causal: bool) -> Tensor:
    (grad, layout), output = as_rows(grad), output.contiguous()
    grad_input = torch.empty_like(output, memory_format=torch.contiguous_format)
    _plan_backward(grad.device, grad.itemsize, grad.shape, layout, scale, causal)(grad, output, grad_input)
    return grad_input
