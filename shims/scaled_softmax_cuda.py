"""Apex's extension module for softmax without a mask, as Megatron calls it: `scale` is a 0-d tensor."""

from torch import Tensor

from apex._ops.softmax import softmax, softmax_backward


def forward(input: Tensor, scale_factor: float | Tensor) -> Tensor:
    return softmax(input, None, float(scale_factor), False)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: float | Tensor) -> Tensor:
    return softmax_backward(output_grads, softmax_results, float(scale_factor), False)
