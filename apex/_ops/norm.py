"""LayerNorm and RMSNorm: one forward op and one backward op behind every norm layer.

`stats` has a column per row of the input: its reciprocal deviation and, for LayerNorm, its mean below.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from apex._backends import portable
from apex._ops.autograd import DifferentiableOp, Gradients, plain_apply
from apex._ops.checks import check_dtype, check_float, check_shape, shape_error
from apex._ops.op import Op, is_plain, needs_grad


def _check_parameters(weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], rms: bool) -> None:
    if weight is not None:
        check_float("weight", weight.dtype)
        check_shape("weight", weight, shape)
    if bias is not None:
        if rms:
            raise RuntimeError("bias is a tensor, but must be None for RMSNorm")
        check_float("bias", bias.dtype)
        check_shape("bias", bias, shape)


def _check_rows(name: str, rows: Tensor, shape: Sequence[int]) -> None:
    check_float(name, rows.dtype)
    if not shape:
        raise RuntimeError("normalized_shape is empty, but must have at least one dimension")
    if rows.shape[-len(shape) :] != tuple(shape):
        raise shape_error(name, rows, f"end in normalized_shape {list(shape)}")


def _stats_shape(rows: Tensor, shape: Sequence[int], rms: bool) -> tuple[int, int]:
    return 1 if rms else 2, math.prod(rows.shape[: -len(shape)])


def _check(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype: torch.dtype,
) -> None:
    _check_rows("input", input, shape)
    _check_parameters(weight, bias, shape, rms)
    check_float("the output", dtype)
    if dtype is torch.float64 and portable.math_dtype(input, weight, bias) is not dtype:
        raise RuntimeError("the output has dtype torch.float64, but then an argument must have it too")


def _fake(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    stats = input.new_empty(_stats_shape(input, shape, rms), dtype=portable.math_dtype(input, weight, bias))
    return input.new_empty(input.shape, dtype=dtype), stats


def _save(
    ctx: Any,
    outputs: tuple[Tensor, Tensor],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    rms: bool,
    dtype: torch.dtype,
) -> None:
    ctx.save_for_backward(input, outputs[1], weight, bias)
    ctx.options = shape, eps, rms


def _wanted(ctx: Any, weight: Tensor | None, bias: Tensor | None) -> tuple[bool, bool]:
    return weight is not None and ctx.needs_input_grad[1], bias is not None and ctx.needs_input_grad[2]


def _backward(ctx: Any, grad: Tensor) -> Gradients:
    input, stats, weight, bias = ctx.saved_tensors
    shape, eps, rms = ctx.options
    if torch.is_grad_enabled():  # a second derivative must see how the statistics depend on the input
        stats = portable.norm(input, weight, bias, shape, eps, rms, grad.dtype)[1]
    wanted = _wanted(ctx, weight, bias)
    return norm_backward(grad, input, stats, weight, bias, shape, rms, False, input.dtype, wanted)


norm = DifferentiableOp(
    "norm(Tensor input, Tensor? weight, Tensor? bias, SymInt[] shape, float eps, bool rms, ScalarType dtype)"
    " -> (Tensor output, Tensor stats)",
    _check,
    _fake,
    _save,
    _backward,
)


def _check_backward(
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
) -> None:
    _check_rows("grad", grad, shape)
    _check_parameters(weight, bias, shape, rms)
    check_float("the input", input_dtype)
    check_shape("saved", saved, grad.shape)
    check_dtype("saved", saved, grad.dtype if saved_output else input_dtype)
    check_shape("stats", stats, _stats_shape(grad, shape, rms))
    check_dtype("stats", stats, torch.float64, *(() if input_dtype is torch.float64 else (torch.float32,)))
    if len(wanted) != 2 or (wanted[0] and weight is None) or (wanted[1] and bias is None):
        raise RuntimeError(f"wanted is {list(wanted)}, but must flag weight and bias, each only if given")


def _fake_backward(
    grad: Tensor,
    saved: Tensor,
    stats: Tensor,
    weight: Tensor,
    bias: Tensor,
    shape: Sequence[int],
    rms: bool,
    saved_output: bool,
    input_dtype: torch.dtype,
    wanted: Sequence[bool],
) -> Gradients:
    return (
        grad.new_empty(grad.shape, dtype=input_dtype),
        weight.new_empty(shape) if wanted[0] else None,
        bias.new_empty(shape) if wanted[1] else None,
    )


# `saved` is the forward's input, or with `saved_output` its output.
norm_backward = Op(
    "norm_backward(Tensor grad, Tensor saved, Tensor stats, Tensor? weight, Tensor? bias, SymInt[] shape,"
    " bool rms, bool saved_output, ScalarType input_dtype, bool[2] wanted) -> (Tensor, Tensor, Tensor)",
    _check_backward,
    _fake_backward,
)


class _NormKeepingOutput(torch.autograd.Function):
    """Saves the output, which the next layer keeps anyway, in place of the input.

    With the input gone, a second derivative reaches it through `stats`, hence the second output.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        input, weight, bias, shape, _, rms, _ = args
        output, stats = norm.kernel(*args)
        ctx.save_for_backward(output, stats, weight, bias)
        ctx.options = shape, rms, input.dtype
        ctx.set_materialize_grads(False)
        return output, stats

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_stats: Tensor | None) -> Gradients:
        output, stats, weight, bias = ctx.saved_tensors
        shape, rms, dtype = ctx.options
        if grad is None:
            grad = torch.zeros_like(output)
        wanted = _wanted(ctx, weight, bias)
        grad_input, grad_weight, grad_bias = norm_backward(
            grad, output, stats, weight, bias, shape, rms, True, dtype, wanted
        )
        if grad_stats is not None:  # d rstd / d input = -rstd² · normalized / width; the mean went unused
            normalized = portable.undo_affine(output.to(stats.dtype), weight, bias)
            per_row = (grad_stats[0] * stats[0] ** 2 / math.prod(shape)).view(
                portable.row_shape(output, shape)
            )
            grad_input = grad_input - (per_row * normalized).to(dtype)
        return grad_input, grad_weight, grad_bias, None, None, None, None


_apply_keeping_output = plain_apply(_NormKeepingOutput)


def _may_keep_output(args: tuple[Any, ...]) -> bool:
    """Whether `(output - bias) / weight` recovers the normalized input nearly to the output's precision."""
    input, weight, bias, *_, dtype = args
    backend = norm.select_backend(args)
    norm.check(*args)
    if not input.is_cpu or not input.numel() or (weight is None and bias is None):
        return True  # on a device, looking at the weight would cost a sync
    largest_bias_ratio = 8 if dtype.itemsize == 2 else 64
    # Below 2^-12, float16 outputs are mostly subnormal.
    smallest_weight = 2**-12 if dtype is torch.float16 else 2 * portable.SMALLEST_DIVISOR
    return backend.smallest_margin(weight, bias, 1 / largest_bias_ratio) >= smallest_weight


def _apply_to_dtensor(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], *options: Any
) -> Tensor:
    from apex._ops.dtensor import map_rows

    def on_local(rows: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return apply_norm(None, rows, weight, bias, shape, *options)

    return map_rows(on_local, input, input.dim() - len(shape), weight=weight, bias=bias)


def apply_norm(
    ctx: Any,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: int | Sequence[int],
    eps: float,
    rms: bool,
    dtype: torch.dtype,
    memory_efficient: bool,
) -> Tensor:
    """Run a norm for a layer (`ctx` is None) or for the forward of an `ApexFunction`."""
    args = input, weight, bias, (shape,) if isinstance(shape, int) else tuple(shape), eps, rms, dtype
    if ctx is not None:
        return norm.forward(ctx, *args)
    if type(input) is not Tensor and hasattr(input, "device_mesh"):
        return _apply_to_dtensor(*args, memory_efficient)
    if (
        memory_efficient
        and not is_dynamo_compiling()
        and needs_grad(args[:3])
        and is_plain(args[:3])
        and _may_keep_output(args)
    ):
        return _apply_keeping_output(*args)[0]
    return norm(*args)
