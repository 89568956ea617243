from collections.abc import Sequence

import torch
from torch import Tensor

from .precision import math_dtype


def empty_rope_output(t: Tensor, batch_major: bool) -> Tensor:
    if batch_major:
        return torch.empty_permuted(t.shape, (1, 0, 2, 3), dtype=t.dtype, device=t.device)
    return torch.empty_like(t, memory_format=torch.contiguous_format)


def _quarter_turn(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, adjoint: bool) -> Tensor:
    return x * cos - _quarter_turn(x * sin) if adjoint else x * cos + _quarter_turn(x) * sin


def _packed_positions(t: Tensor, table: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's row in the table, and whether it has one."""
    tokens, bounds = torch.arange(t.shape[0], device=t.device), cu_seqlens.long().contiguous()
    sequence = torch.searchsorted(bounds, tokens, right=True) - 1
    positions = tokens - bounds[sequence.clamp(min=0)]
    known = (tokens < bounds[-1]) & (positions >= 0) & (positions < table.shape[0])
    return positions * known, known[:, None, None]


def rope(
    t: Tensor, table: Tensor, sin: Tensor | None, cu_seqlens: Tensor | None, batch_major: bool, adjoint: bool
) -> Tensor:
    dtype, width = math_dtype(t, table, sin), table.shape[-1]
    if cu_seqlens is not None:
        positions, known = _packed_positions(t, table, cu_seqlens)

    def look_up(table: Tensor) -> Tensor:
        return (table[: t.shape[0]] if cu_seqlens is None else table[positions, 0]).to(dtype)

    rows = look_up(table)
    cos, sin = (rows.cos(), rows.sin()) if sin is None else (rows, look_up(sin))
    rotated = _rotate(t[..., :width].to(dtype), cos, sin, adjoint).to(t.dtype)
    if cu_seqlens is not None:
        rotated = torch.where(known, rotated, t[..., :width])
    output = torch.cat((rotated, t[..., width:]), -1)
    return output.transpose(0, 1).contiguous().transpose(0, 1).clone() if batch_major else output.contiguous()


def _products(grad: Tensor, t: Tensor, dims: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The gradients of a rotation's cosines and sines, summed over the dimensions that share them."""
    grad, t = grad.to(dtype), t.to(dtype)
    return (grad * t).sum(dims), (grad * _quarter_turn(t)).sum(dims)


def _pad_rows(rows: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, count - rows.shape[0]))


def rope_table_gradients(
    grad: Tensor, t: Tensor, table: Tensor, sin: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    dtype, (count, _, _, width) = math_dtype(t, table, sin), table.shape
    products = _products(grad[..., :width], t[..., :width], list(range(1, t.dim() - 1)), dtype)
    if cu_seqlens is None:
        rows = [_pad_rows(product, count) for product in products]
    else:
        positions, known = _packed_positions(t, table, cu_seqlens)
        zeros = products[0].new_zeros(count, width)
        rows = [zeros.index_add(0, positions, torch.where(known[:, 0], product, 0.0)) for product in products]
    grad_cos, grad_sin = rows[0].reshape(table.shape), rows[1].reshape(table.shape)
    if sin is not None:
        return grad_cos.to(table.dtype), grad_sin.to(sin.dtype)
    angles = table.to(dtype)
    return (grad_sin * angles.cos() - grad_cos * angles.sin()).to(table.dtype), None


def _image_halves(t: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    batch, _, heads, channels = t.shape
    image = t.reshape(batch, height, width, heads, channels)
    return image[..., : channels // 2], image[..., channels // 2 :]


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
    by_row, by_column = _image_halves(t.to(math_dtype(t, cos_h, sin_h, cos_w, sin_w)), height, width)
    by_row = _rotate(by_row, cos_h[:, :height, None], sin_h[:, :height, None], adjoint)
    by_column = _rotate(by_column, cos_w[:, None, :width], sin_w[:, None, :width], adjoint)
    return torch.cat((by_row, by_column), -1).reshape(t.shape).to(t.dtype).contiguous()


def rope_2d_table_gradients(
    grad: Tensor, t: Tensor, tables: Sequence[Tensor], height: int, width: int
) -> list[Tensor]:
    dtype = math_dtype(t, *tables)
    grads, halves = _image_halves(grad, height, width), _image_halves(t, height, width)
    products = (
        *_products(grads[0], halves[0], [0, 2, 3], dtype),
        *_products(grads[1], halves[1], [0, 1, 3], dtype),
    )
    return [
        _pad_rows(product, table.shape[1]).reshape(table.shape).to(table.dtype)
        for product, table in zip(products, tables, strict=True)
    ]
