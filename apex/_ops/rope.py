"""Rotary position embedding: one rotation, with three ways to look up a token's position.

Channel i pairs with channel i + width / 2, where width is the table's; later channels are copied.
`adjoint` applies the transposed rotation, which makes each op its own backward.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from apex._backends import portable
from apex._ops.autograd import DifferentiableOp, Gradients
from apex._ops.checks import check_dtype, check_float, check_shape, shape_error


def _check(
    t: Tensor, table: Tensor, sin: Tensor | None, cu_seqlens: Tensor | None, batch_major: bool, adjoint: bool
) -> None:
    check_float("t", t.dtype)
    if cu_seqlens is None:
        if t.dim() != 4:
            raise shape_error("t", t, "be [sequence, batch, heads, channels]")
        positions = t.shape[0]
    else:
        if t.dim() != 3:
            raise shape_error("t", t, "be [tokens, heads, channels]")
        if cu_seqlens.dim() != 1 or cu_seqlens.numel() == 0:
            raise shape_error("cu_seqlens", cu_seqlens, "be [sequences + 1]")
        check_dtype("cu_seqlens", cu_seqlens, torch.int32, torch.int64)
        if batch_major:
            raise RuntimeError("batch_major is True, but must be False with cu_seqlens")
        positions = 1 if t.shape[0] > 0 else 0
    name, shape = "freqs" if sin is None else "cos", table.shape
    check_float(name, table.dtype)
    if len(shape) != 4 or shape[0] < positions or shape[1] != 1 or shape[2] != 1:
        raise shape_error(name, table, f"be [{positions} or more, 1, 1, width]")
    if shape[3] % 2 or shape[3] > t.shape[-1]:
        raise shape_error(name, table, f"have an even width of at most t's {t.shape[-1]} channels")
    if sin is not None:
        check_float("sin", sin.dtype)
        check_shape("sin", sin, shape)


def _check_indices(t: Tensor, table: Tensor, sin: Tensor | None, cu_seqlens: Tensor | None, *_: bool) -> None:
    if cu_seqlens is None:
        return
    bounds, tokens, positions = cu_seqlens.tolist(), t.shape[0], table.shape[0]
    if bounds[0] < 0 or bounds[-1] > tokens:
        raise RuntimeError(f"cu_seqlens runs from {bounds[0]} to {bounds[-1]}, but t has {tokens} tokens")
    for start, end in pairwise(bounds):
        if end < start:
            raise RuntimeError(f"cu_seqlens falls from {start} to {end}, but must not decrease")
        if end - start > positions:
            raise RuntimeError(
                f"cu_seqlens holds a sequence of {end - start} tokens, "
                f"but the table has {positions} positions"
            )


def _fake(
    t: Tensor, table: Tensor, sin: Tensor | None, cu_seqlens: Tensor | None, batch_major: bool, adjoint: bool
) -> Tensor:
    return portable.empty_rope_output(t, batch_major)


def _save(
    ctx: Any,
    output: Tensor,
    t: Tensor,
    table: Tensor,
    sin: Tensor | None,
    cu_seqlens: Tensor | None,
    *options: bool,
) -> None:
    learned = table.requires_grad or (sin is not None and sin.requires_grad)
    ctx.save_for_backward(t if learned else None, table, sin, cu_seqlens)
    ctx.options = options


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    t, table, sin, cu_seqlens = ctx.saved_tensors
    batch_major, adjoint = ctx.options
    grad_t = rope(grad, table, sin, cu_seqlens, batch_major, not adjoint)
    if t is None:
        return grad_t, None, None, None
    if adjoint:  # <grad, Rᵀ t> = <t, R grad>
        grad, t = t, grad
    return grad_t, *portable.rope_table_gradients(grad, t, table, sin, cu_seqlens), None


# `table` holds cosines, or angles if `sin` is None. `t` is [sequence, batch, heads, channels], or with
# `cu_seqlens` [tokens, heads, channels]. `batch_major` lays the output out with the batch outermost.
rope = DifferentiableOp(
    "rope(Tensor t, Tensor table, Tensor? sin, Tensor? cu_seqlens, bool batch_major, bool adjoint) -> Tensor",
    _check,
    _fake,
    _save,
    _backward,
    _check_indices,
)


def _check_2d(
    t: Tensor,
    cos_h: Tensor,
    sin_h: Tensor,
    cos_w: Tensor,
    sin_w: Tensor,
    height: int,
    width: int,
    adjoint: bool,
) -> None:
    check_float("t", t.dtype)
    if height < 0 or width < 0:
        raise RuntimeError(f"the image is {height} by {width}, but neither side may be negative")
    if t.dim() != 4 or t.shape[1] != height * width or t.shape[3] % 4:
        raise shape_error("t", t, f"be [batch, {height} * {width}, heads, a multiple of 4]")
    half = t.shape[3] // 2
    tables = (
        ("cos_h", cos_h, height),
        ("sin_h", sin_h, height),
        ("cos_w", cos_w, width),
        ("sin_w", sin_w, width),
    )
    for name, table, positions in tables:
        check_float(name, table.dtype)
        shape = table.shape
        if len(shape) != 4 or shape[0] != 1 or shape[1] < positions or shape[2] != 1 or shape[3] != half:
            raise shape_error(name, table, f"be [1, {positions} or more, 1, {half}]")


def _fake_2d(t: Tensor, *_: Any) -> Tensor:
    return t.new_empty(t.shape)


def _save_2d(ctx: Any, output: Tensor, t: Tensor, *args: Any) -> None:
    tables, ctx.options = args[:4], args[4:]
    ctx.save_for_backward(t if any(table.requires_grad for table in tables) else None, *tables)


def _backward_2d(ctx: Any, grad: Tensor) -> Gradients:
    t, *tables = ctx.saved_tensors
    height, width, adjoint = ctx.options
    grad_t = rope_2d(grad, *tables, height, width, not adjoint)
    if t is None:
        return grad_t, None, None, None, None
    if adjoint:
        grad, t = t, grad
    return grad_t, *portable.rope_2d_table_gradients(grad, t, tables, height, width)


# `t` is [batch, height * width, heads, channels]: the first half of the channels turns with the pixel's
# row, the second with its column.
rope_2d = DifferentiableOp(
    "rope_2d(Tensor t, Tensor cos_h, Tensor sin_h, Tensor cos_w, Tensor sin_w, SymInt height, SymInt width,"
    " bool adjoint) -> Tensor",
    _check_2d,
    _fake_2d,
    _save_2d,
    _backward_2d,
)
