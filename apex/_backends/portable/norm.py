from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .precision import math_dtype

# When the input is recovered from the output, smaller weights count as this, to keep gradients finite.
SMALLEST_DIVISOR = 2**-20


def row_shape(rows: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of one value per row that broadcasts against `rows`."""
    return (*rows.shape[: -len(shape)], *(1,) * len(shape))


def undo_affine(output: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if bias is not None:
        output = output - bias
    if weight is not None:
        weight = weight.to(output.dtype)
        output = output / torch.where(weight.abs() < SMALLEST_DIVISOR, SMALLEST_DIVISOR, weight)
    return output


def smallest_margin(weight: Tensor | None, bias: Tensor | None, share: float) -> float:
    """The least `|weight| - |bias| * share`. At least one of the two is given, on the CPU."""
    margin: Any = 1 if weight is None else weight.detach().double().abs()
    if bias is not None:
        margin = margin - bias.detach().double().abs() * share
    return margin.min().item()


def norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    dims = list(range(-len(shape), 0))
    x = input.to(math_dtype(input, weight, bias))
    if not rms:
        mean = x.mean(dims, keepdim=True)
        x = x - mean
        rounding = x.mean(dims, keepdim=True)  # of the mean, which matters when it dwarfs the spread
        x, mean = x - rounding, mean + rounding
    rstd = torch.rsqrt((x * x).mean(dims, keepdim=True) + eps)
    output = x * rstd
    if weight is not None:
        output = output * weight
    if bias is not None:
        output = output + bias
    stats = torch.stack([rstd.flatten()] if rms else [rstd.flatten(), mean.flatten()])
    return output.to(dtype).contiguous(), stats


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
    dims, per_row = list(range(-len(shape), 0)), row_shape(grad, shape)
    dtype = math_dtype(grad, saved, stats, weight, bias)
    grad, saved, rstd = grad.to(dtype), saved.to(dtype), stats[0].reshape(per_row)
    if saved_output:
        normalized = undo_affine(saved, weight, bias)
    else:
        normalized = (saved if rms else saved - stats[1].reshape(per_row)) * rstd

    scaled = grad if weight is None else grad * weight
    grad_input = scaled - normalized * (scaled * normalized).mean(dims, keepdim=True)
    if not rms:
        grad_input = grad_input - scaled.mean(dims, keepdim=True)

    def sum_rows(rows: Tensor, like: Tensor) -> Tensor:
        return rows.reshape(stats.shape[1], *shape).sum(0).to(like.dtype).contiguous()

    return (
        (grad_input * rstd).to(input_dtype).contiguous(),
        sum_rows(grad * normalized, weight) if wanted[0] and weight is not None else None,
        sum_rows(grad, bias) if wanted[1] and bias is not None else None,
    )
