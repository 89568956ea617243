import math
from collections.abc import Sequence

import torch
from torch import Tensor

from apex._backends import portable

from . import library


def _flattened(shape: Sequence[int], *tensors: Tensor | None) -> list[Tensor | None]:
    """The kernels normalize over the last dimension alone."""
    return [None if tensor is None else tensor.flatten(-len(shape)) for tensor in tensors]


def norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    output = torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)
    stats = input.new_empty(1 if rms else 2, input.numel() // math.prod(shape), dtype=torch.float32)
    operands = (input, weight, bias) if len(shape) == 1 else _flattened(shape, input, weight, bias)
    library.kernels.norm(*operands, eps, rms, output, stats)
    return output, stats


def smallest_margin(weight: Tensor | None, bias: Tensor | None, share: float) -> float:
    return library.kernels.smallest_margin(
        *(None if t is None else t.flatten() for t in (weight, bias)), share
    )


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
    contiguous = torch.contiguous_format
    gradients = (
        torch.empty_like(grad, dtype=input_dtype, memory_format=contiguous),
        torch.empty_like(weight, memory_format=contiguous) if wanted[0] and weight is not None else None,
        torch.empty_like(bias, memory_format=contiguous) if wanted[1] and bias is not None else None,
    )
    operands = (
        (grad, saved, weight, bias) if len(shape) == 1 else _flattened(shape, grad, saved, weight, bias)
    )
    library.kernels.norm_backward(
        *operands, stats.contiguous(), rms, saved_output, portable.SMALLEST_DIVISOR, *gradients
    )
    return gradients
