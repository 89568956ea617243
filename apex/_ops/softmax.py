"""Scaled, masked softmax over the last dimension: one pair of ops behind every variant.

A key is hidden where `mask` is nonzero and, if `causal`, where it follows its query; the last query sees
every key. Backward needs no mask: a probability of 0 passes no gradient, not even a NaN.
"""

from typing import Any

import torch
from torch import Tensor

from apex._ops.autograd import DifferentiableOp, Gradients
from apex._ops.checks import check_dtype, check_float, check_shape, shape_error
from apex._ops.op import Op

MASK_DTYPES = (torch.bool, torch.uint8)


def _check_scores(name: str, scores: Tensor) -> None:
    check_float(name, scores.dtype)
    if scores.dim() < 2:
        raise shape_error(name, scores, "be [..., queries, keys]")


def _check(input: Tensor, mask: Tensor | None, scale: float, causal: bool) -> None:
    _check_scores("input", input)
    if mask is None:
        return
    check_dtype("mask", mask, *MASK_DTYPES)
    extra = input.dim() - mask.dim()
    if extra < 0 or any(m != n and m != 1 for m, n in zip(mask.shape, input.shape[extra:], strict=True)):
        raise shape_error("mask", mask, f"broadcast to the input's {list(input.shape)}")


def _check_backward(grad: Tensor, output: Tensor, scale: float, causal: bool) -> None:
    _check_scores("grad", grad)
    check_shape("output", output, grad.shape)
    check_dtype("output", output, grad.dtype)


def _fake(scores: Tensor, other: Tensor | None, scale: float, causal: bool) -> Tensor:
    return scores.new_empty(scores.shape)


def _save(ctx: Any, output: Tensor, input: Tensor, mask: Tensor | None, scale: float, causal: bool) -> None:
    ctx.save_for_backward(output)
    ctx.options = scale, causal


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    return softmax_backward(grad, *ctx.saved_tensors, *ctx.options), None


softmax = DifferentiableOp(
    "softmax(Tensor input, Tensor? mask, float scale, bool causal) -> Tensor", _check, _fake, _save, _backward
)

# `causal` promises that `output` is 0 on the causally hidden keys, so that they need not be read.
softmax_backward = Op(
    "softmax_backward(Tensor grad, Tensor output, float scale, bool causal) -> Tensor", _check_backward, _fake
)
