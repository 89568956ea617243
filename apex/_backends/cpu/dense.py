from collections.abc import Sequence

import torch
from torch import Tensor

from . import library


def beats_torch_linear(input: Tensor, weight: Tensor) -> bool:
    return False


def dense(input: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> tuple[Tensor, Tensor | None]:
    output = input.new_empty(*input.shape[:-1], weight.shape[0])
    rows, flat = input.reshape(-1, weight.shape[1]), output.view(-1, weight.shape[0])
    if bias is None:
        torch.mm(rows, weight.t(), out=flat)
    else:
        torch.addmm(bias, rows, weight.t(), out=flat)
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
        (grad @ weight).view(input.shape) if wanted[0] else None,
        grad.t() @ input.reshape(-1, weight.shape[1]) if wanted[1] else None,
        grad_bias,
    )
