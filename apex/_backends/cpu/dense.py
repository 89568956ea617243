from collections.abc import Sequence

import torch
from torch import Tensor

from . import library, product

# Multiply-adds below which a faster product saves less than our Python costs. In 16 bits, torch's call
# itself is slow.
_SMALL_FLOAT32_LAYER, _SMALL_LAYER = 2**21, 2**16


def beats_torch_linear(input: Tensor, weight: Tensor) -> bool:
    columns, terms = weight.shape
    rows = input.numel() // terms
    small = _SMALL_FLOAT32_LAYER if weight.dtype is torch.float32 else _SMALL_LAYER
    work = (rows + 8) * terms * columns  # reading the weight costs about as much as 8 rows
    return work >= small and product.kernel_wins(rows, weight.t())


def dense(input: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> tuple[Tensor, Tensor | None]:
    shape = (*input.shape[:-1], weight.shape[0])
    output = product.multiply(input.reshape(-1, weight.shape[1]), weight.t(), shape, bias)
    if not gelu:
        return output, None
    activated = torch.empty_like(output)
    library.kernels.gelu(output, output.numel(), activated)
    return activated, output


def dense_backward(
    grad: Tensor, input: Tensor, weight: Tensor, pre_gelu: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    grad_bias = grad.new_empty(weight.shape[0]) if wanted[2] else None
    if pre_gelu is not None:
        grad_output, grad = grad, torch.empty_like(grad, memory_format=torch.contiguous_format)
        library.kernels.epilogue_backward(grad_output, pre_gelu, grad, grad_bias)
    elif wanted[2]:
        library.kernels.epilogue_backward(grad, None, None, grad_bias)
    grad = grad.reshape(-1, weight.shape[0])
    return (
        product.multiply(grad, weight, input.shape) if wanted[0] else None,
        product.multiply(grad.t(), input.reshape(-1, weight.shape[1]), weight.shape) if wanted[1] else None,
        grad_bias,
    )
