"""Apex's extension module for the norms: forward and backward as separate calls, with row statistics.

`mean` and `invvar`, the reciprocal deviation, have one element per row.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops.norm import norm, norm_backward
from apex._ops.op import Op

Shape = Sequence[int]
Tensors = list[Tensor]


def _forward(
    input: Tensor,
    shape: Shape,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    rms: bool,
    like: Tensor,
) -> Tensors:
    output, stats = Op.__call__(norm, input, gamma, beta, tuple(shape), eps, rms, like.dtype)
    return [output, *reversed(stats.unbind())]


def _backward(
    dout: Tensor,
    stats: Tensors,
    saved: Tensor,
    shape: Shape,
    gamma: Tensor | None,
    beta: Tensor | None,
    rms: bool,
    memory_efficient: bool,
) -> Tensors:
    wanted = gamma is not None, beta is not None
    gradients = norm_backward(
        dout, saved, torch.stack(stats), gamma, beta, tuple(shape), rms, memory_efficient, saved.dtype, wanted
    )
    return [gradient for gradient in gradients if gradient is not None]


def forward(input: Tensor, normalized_shape: Shape, epsilon: float) -> Tensors:
    """Returns the output, `mean` and `invvar`."""
    return _forward(input, normalized_shape, None, None, epsilon, False, input)


def forward_affine(
    input: Tensor, normalized_shape: Shape, gamma: Tensor, beta: Tensor, epsilon: float
) -> Tensors:
    return _forward(input, normalized_shape, gamma, beta, epsilon, False, input)


def forward_affine_mixed_dtypes(
    input: Tensor, normalized_shape: Shape, gamma: Tensor, beta: Tensor, epsilon: float
) -> Tensors:
    return _forward(input, normalized_shape, gamma, beta, epsilon, False, gamma)


def backward_affine(
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Shape,
    gamma: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    memory_efficient: bool = False,
) -> Tensors:
    """Returns the gradients of the input, `gamma` and `beta`."""
    if mean is None and not memory_efficient:
        raise RuntimeError("mean is None, but must be a tensor unless memory_efficient is set")
    stats = [invvar, invvar if mean is None else mean]  # from the output, no mean is read
    return _backward(dout, stats, input_or_output, normalized_shape, gamma, beta, False, memory_efficient)


def backward(
    dout: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Shape,
    epsilon: float,
    memory_efficient: bool = False,
) -> Tensor:
    return backward_affine(
        dout, mean, invvar, input_or_output, normalized_shape, None, None, epsilon, memory_efficient
    )[0]


def rms_forward(input: Tensor, normalized_shape: Shape, epsilon: float) -> Tensors:
    """Returns the output and `invvar`."""
    return _forward(input, normalized_shape, None, None, epsilon, True, input)


def rms_forward_affine(input: Tensor, normalized_shape: Shape, gamma: Tensor, epsilon: float) -> Tensors:
    return _forward(input, normalized_shape, gamma, None, epsilon, True, gamma)


rms_forward_affine_mixed_dtypes = rms_forward_affine


def rms_backward_affine(
    dout: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Shape,
    gamma: Tensor | None,
    epsilon: float,
    memory_efficient: bool = False,
) -> Tensors:
    """Returns the gradients of the input and `gamma`."""
    return _backward(dout, [invvar], input_or_output, normalized_shape, gamma, None, True, memory_efficient)


def rms_backward(
    dout: Tensor,
    invvar: Tensor,
    input_or_output: Tensor,
    normalized_shape: Shape,
    epsilon: float,
    memory_efficient: bool = False,
) -> Tensor:
    return rms_backward_affine(
        dout, invvar, input_or_output, normalized_shape, None, epsilon, memory_efficient
    )[0]
