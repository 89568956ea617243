"""Rotary position embedding. A program takes a few tokens and many heads, which share the table's rows."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._backends import portable

from .launch import Launch, kernel, planner
from .rows import load_floats, multiple, row_start, tile_rows, vector_size

_THREADS = 128
_PAIRS_PER_PROGRAM = 2048


@triton.jit
def _tile(tokens: tl.tensor, heads: tl.tensor, TOKENS: tl.constexpr, HEADS: tl.constexpr) -> tl.tensor:
    """This program's tokens [TOKENS, 1] and heads [1, HEADS, 1], and which of their rows exist."""
    head_tiles = tl.cdiv(heads, HEADS)
    token = tile_rows(tl.program_id(0) // head_tiles, tokens, TOKENS)
    head = tl.program_id(0) % head_tiles * HEADS + tl.arange(0, HEADS)[None, :, None]
    return token, head, (token < tokens)[:, :, None] & (head < heads)


@triton.jit
def _rotate(
    t_ptr: tl.tensor,
    output_ptr: tl.tensor,
    inside: tl.tensor,
    table_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    position: tl.tensor,
    known: tl.tensor,
    ADJOINT: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS_UNKNOWN: tl.constexpr,
) -> None:
    """Turn 2 * HALF channels of the rows at `t_ptr` by the table's row `position`, where that is `known`."""
    for start in range(0, HALF, BLOCK):
        channel = start + tl.arange(0, BLOCK)[None, None, :]
        paired = inside & (channel < HALF)
        low, high = load_floats(t_ptr + channel, paired), load_floats(t_ptr + HALF + channel, paired)

        column = start + tl.arange(0, BLOCK)[None, :]
        at, listed = position.to(tl.int64) * (2 * HALF) + column, known & (column < HALF)
        cos_low, cos_high = load_floats(table_ptr + at, listed), load_floats(table_ptr + HALF + at, listed)
        if sin_ptr is None:
            sin_low, sin_high = tl.sin(cos_low), tl.sin(cos_high)
            cos_low, cos_high = tl.cos(cos_low), tl.cos(cos_high)
        else:
            sin_low, sin_high = load_floats(sin_ptr + at, listed), load_floats(sin_ptr + HALF + at, listed)
        if ADJOINT:
            sin_low, sin_high = -sin_high, -sin_low

        new_low = low * cos_low[:, None, :] - high * sin_low[:, None, :]
        new_high = high * cos_high[:, None, :] + low * sin_high[:, None, :]
        if PASS_UNKNOWN:
            new_low = tl.where(known[:, :, None], new_low, low)
            new_high = tl.where(known[:, :, None], new_high, high)
        tl.store(output_ptr + channel, new_low, mask=paired)
        tl.store(output_ptr + HALF + channel, new_high, mask=paired)


@triton.jit
def _packed_position(token: tl.tensor, bounds_ptr: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """Each token's place in its sequence, by bisection; negative for a token outside them all."""
    first, count = tl.zeros(token.shape, sequences.dtype), sequences
    while count > 1:
        half = count // 2
        first = tl.where(tl.load(bounds_ptr + first + half) <= token, first + half, first)
        count -= half
    position = token.to(tl.int64) - tl.load(bounds_ptr + first)
    return tl.where(token < tl.load(bounds_ptr + sequences), position, -1)


@kernel
def _rope(
    t_ptr: tl.tensor,
    table_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    output_ptr: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    head_stride: tl.tensor,
    output_outer_stride: tl.tensor,
    output_inner_stride: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    ADJOINT: tl.constexpr,
    CHANNELS: tl.constexpr,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    COPY_BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    token, head, inside = _tile(tokens, heads, TOKENS, HEADS)
    t_ptr += row_start(token, batch, outer_stride, inner_stride, VECTOR)[:, :, None]
    t_ptr += head.to(tl.int64) * multiple(head_stride, VECTOR)
    output_ptr += row_start(token, batch, output_outer_stride, output_inner_stride, VECTOR)[:, :, None]
    output_ptr += head.to(tl.int64) * CHANNELS

    if bounds_ptr is None:
        position, known = token // batch, token < tokens
    else:
        position = _packed_position(token, bounds_ptr, sequences)
        known = (position >= 0) & (position < positions)
    _rotate(
        t_ptr,
        output_ptr,
        inside,
        table_ptr,
        sin_ptr,
        position,
        known,
        ADJOINT,
        HALF,
        BLOCK,
        bounds_ptr is not None,
    )
    for start in range(2 * HALF, CHANNELS, COPY_BLOCK):
        channel = start + tl.arange(0, COPY_BLOCK)[None, None, :]
        copied = inside & (channel < CHANNELS)
        tl.store(output_ptr + channel, tl.load(t_ptr + channel, mask=copied), mask=copied)


def _block(channels: int) -> int:
    return min(triton.next_power_of_2(max(channels, 1)), 256)


def _tile_settings(
    itemsize: int, shape: Sequence[int], strides: Sequence[int], half: int, span: int, adjoint: bool
) -> dict[str, Any]:
    """For [outer, inner, heads, channels], in tiles whose widest access is to `span` channels."""
    outer, inner, heads, channels = shape
    strides = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    rows = _PAIRS_PER_PROGRAM // _block(span)
    # With an angle for every thread, Triton takes each sine once and shares it among the heads.
    head_tile = min(triton.next_power_of_2(heads), max(1, rows * _block(half) // _THREADS), rows)
    while head_tile > 1 and -heads % head_tile * 4 > heads:  # 40 heads go in eights
        head_tile //= 2
    token_tile = min(rows // head_tile, 4 * _THREADS // _block(half))  # more sines would crowd the registers
    return {
        "programs": triton.cdiv(outer * inner, token_tile) * triton.cdiv(heads, head_tile),
        "threads": _THREADS,
        "tokens": outer * inner,
        "heads": heads,
        "outer_stride": strides[0],
        "inner_stride": strides[1],
        "head_stride": strides[2],
        "ADJOINT": adjoint,
        "HALF": half,
        "TOKENS": token_tile,
        "HEADS": head_tile,
        "BLOCK": _block(half),
        "VECTOR": vector_size(itemsize, channels, *strides[:3]),
    }


@planner
def _plan(
    device: torch.device,
    itemsize: int,
    shape: Sequence[int],
    strides: Sequence[int],
    table_shape: Sequence[int],
    sequences: int,
    batch_major: bool,
    adjoint: bool,
) -> Launch:
    if len(shape) == 3:  # packed tokens are a batch of one
        shape, strides = (shape[0], 1, *shape[1:]), (strides[0], 0, *strides[1:])
    length, batch, heads, channels = shape
    half, copied = table_shape[3] // 2, channels - table_shape[3]
    span = max(half, triton.cdiv(copied, 2))
    return Launch(
        _rope,
        device,
        **_tile_settings(itemsize, shape, strides, half, span, adjoint),
        batch=batch,
        output_outer_stride=heads * channels * (1 if batch_major else batch),
        output_inner_stride=heads * channels * (length if batch_major else 1),
        positions=table_shape[0],
        sequences=sequences,
        CHANNELS=channels,
        COPY_BLOCK=_block(copied),
    )


def rope(
    t: Tensor, table: Tensor, sin: Tensor | None, cu_seqlens: Tensor | None, batch_major: bool, adjoint: bool
) -> Tensor:
    if t.stride(-1) != 1:
        t = t.contiguous()
    if sin is not None:
        sin = sin.contiguous()
    elif table.itemsize < 4:  # Triton would share narrow angles among the threads, and take each sine in all
        table = table.float()
    sequences = 0
    if cu_seqlens is not None:
        cu_seqlens, sequences = cu_seqlens.contiguous(), cu_seqlens.numel() - 1
    output = portable.empty_rope_output(t, batch_major)
    launch = _plan(t.device, t.itemsize, t.shape, t.stride(), table.shape, sequences, batch_major, adjoint)
    launch(t, table.contiguous(), sin, cu_seqlens, output)
    return output


@kernel
def _rope_2d(
    t_ptr: tl.tensor,
    cos_h_ptr: tl.tensor,
    sin_h_ptr: tl.tensor,
    cos_w_ptr: tl.tensor,
    sin_w_ptr: tl.tensor,
    output_ptr: tl.tensor,
    tokens: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    heads: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    head_stride: tl.tensor,
    ADJOINT: tl.constexpr,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    token, head, inside = _tile(tokens, heads, TOKENS, HEADS)
    t_ptr += row_start(token, pixels, outer_stride, inner_stride, VECTOR)[:, :, None]
    t_ptr += head.to(tl.int64) * multiple(head_stride, VECTOR)
    output_ptr += (token.to(tl.int64)[:, :, None] * heads + head) * (4 * HALF)
    pixel, known = token % pixels, token < tokens
    _rotate(
        t_ptr, output_ptr, inside, cos_h_ptr, sin_h_ptr, pixel // width, known, ADJOINT, HALF, BLOCK, False
    )
    t_ptr += 2 * HALF
    output_ptr += 2 * HALF
    _rotate(
        t_ptr, output_ptr, inside, cos_w_ptr, sin_w_ptr, pixel % width, known, ADJOINT, HALF, BLOCK, False
    )


@planner
def _plan_2d(
    device: torch.device,
    itemsize: int,
    shape: Sequence[int],
    strides: Sequence[int],
    width: int,
    adjoint: bool,
) -> Launch:
    half = shape[3] // 4
    settings = _tile_settings(itemsize, shape, strides, half, half, adjoint)
    return Launch(_rope_2d, device, **settings, pixels=shape[1], width=width)


def rope_2d(
    t: Tensor,
    cos_h: Tensor,
    sin_h: Tensor,
    cos_w: Tensor,
    sin_w: Tensor,
    height: int,
    width: int,
    adjoint: bool,
) -> Tensor:
    if t.stride(-1) != 1:
        t = t.contiguous()
    output = torch.empty_like(t, memory_format=torch.contiguous_format)
    launch = _plan_2d(t.device, t.itemsize, t.shape, t.stride(), width, adjoint)
    launch(t, cos_h.contiguous(), sin_h.contiguous(), cos_w.contiguous(), sin_w.contiguous(), output)
    return output
