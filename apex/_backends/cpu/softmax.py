import torch
from torch import Tensor

from . import library


def softmax(input: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    output = torch.empty_like(input, memory_format=torch.contiguous_format)
    library.kernels.softmax(input, mask, scale, causal, output)
    return output


def softmax_backward(grad: Tensor, output: Tensor, scale: float, causal: bool) -> Tensor:
    grad_input = torch.empty_like(grad, memory_format=torch.contiguous_format)
    library.kernels.softmax_backward(grad, output, scale, causal, grad_input)
    return grad_input
