"""A linear layer, optionally followed by the tanh form of GELU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from apex._ops.autograd import DifferentiableOp, Gradients
from apex._ops.checks import check_dtype, check_float, check_shape, shape_error
from apex._ops.op import Op, is_plain


def _check(input: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> None:
    check_float("input", input.dtype)
    check_dtype("weight", weight, input.dtype)
    if weight.dim() != 2:
        raise shape_error("weight", weight, "be [out_features, in_features]")
    if input.dim() == 0 or input.shape[-1] != weight.shape[1]:
        raise shape_error("input", input, f"end in the weight's {weight.shape[1]} in_features")
    if bias is not None:
        check_dtype("bias", bias, input.dtype)
        check_shape("bias", bias, (weight.shape[0],))


def _fake(input: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> tuple[Tensor, Tensor | None]:
    shape = (*input.shape[:-1], weight.shape[0])
    return input.new_empty(shape), input.new_empty(shape) if gelu else None


def _save(
    ctx: Any,
    outputs: tuple[Tensor, Tensor | None],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gelu: bool,
) -> None:
    # A frozen weight needs no activation kept; a stand-in without storage tells backward the shape.
    kept = input if gelu or weight.requires_grad else input.new_zeros(()).expand(input.shape)
    ctx.save_for_backward(kept, weight, bias, outputs[1])


def gradients(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pre_gelu: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    if pre_gelu is not None and torch.is_grad_enabled():  # a second derivative must see where it came from
        pre_gelu = dense(input, weight, bias, False)
    return dense_backward(grad, input, weight, pre_gelu, wanted)


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    input, weight, bias, pre_gelu = ctx.saved_tensors
    needs = ctx.needs_input_grad
    return gradients(grad, input, weight, bias, pre_gelu, (needs[0], needs[1], bias is not None and needs[2]))


dense = DifferentiableOp(
    "dense(Tensor input, Tensor weight, Tensor? bias, bool gelu) -> (Tensor output, Tensor pre_gelu)",
    _check,
    _fake,
    _save,
    _backward,
)


def _check_backward(
    grad: Tensor, input: Tensor, weight: Tensor, pre_gelu: Tensor | None, wanted: Sequence[bool]
) -> None:
    _check(input, weight, None, False)
    check_dtype("grad", grad, input.dtype)
    check_shape("grad", grad, (*input.shape[:-1], weight.shape[0]))
    if pre_gelu is not None:
        check_dtype("pre_gelu", pre_gelu, grad.dtype)
        check_shape("pre_gelu", pre_gelu, grad.shape)
    if len(wanted) != 3:
        raise RuntimeError(f"wanted is {list(wanted)}, but must flag input, weight and bias")


def _fake_backward(
    grad: Tensor, input: Tensor, weight: Tensor, pre_gelu: Tensor | None, wanted: Sequence[bool]
) -> Gradients:
    shapes = input.shape, weight.shape, weight.shape[:1]
    return tuple(grad.new_empty(shape) if flag else None for shape, flag in zip(shapes, wanted, strict=True))


dense_backward = Op(
    "dense_backward(Tensor grad, Tensor input, Tensor weight, Tensor? pre_gelu, bool[3] wanted)"
    " -> (Tensor, Tensor, Tensor)",
    _check_backward,
    _fake_backward,
)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The op without GELU; or torch's own, with its cheaper autograd, where the back end has no better."""
    if is_dynamo_compiling() or not is_plain(tensors := (input, weight, bias)):
        return dense(input, weight, bias, False)
    backend = dense.select_backend(tensors)
    _check(input, weight, bias, False)
    if backend.beats_torch_linear(input, weight):
        return dense(input, weight, bias, False)
    if torch._C._is_any_autocast_enabled():  # the layers have cast already; an op keeps its dtypes
        with torch._C._DisableAutocast():
            return torch.nn.functional.linear(input, weight, bias)
    return torch.nn.functional.linear(input, weight, bias)
