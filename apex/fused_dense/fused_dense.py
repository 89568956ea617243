"""Linear layers with the bias, GELU and their gradients fused around the matrix products."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from apex._autocast_utils import _cast_if_autocast_enabled
from apex._ops.autograd import ApexFunction, Gradients, one_per_input
from apex._ops.dense import dense, gradients, linear
from apex._ops.op import Op


class FusedDenseFunc(ApexFunction):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear(input, weight, bias) if ctx is None else dense.forward(ctx, input, weight, bias, False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return one_per_input(ctx, dense.backward(ctx, grad_output))


class DenseNoBiasFunc(FusedDenseFunc):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:  # type: ignore[override]
        return FusedDenseFunc.forward(ctx, input, weight, None)


class FusedDenseGeluDenseFunc(ApexFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
    ) -> Tensor:
        if ctx is None:
            return linear(dense(input, weight1, bias1, True), weight2, bias2)
        hidden, pre_gelu = Op.__call__(dense, input, weight1, bias1, True)
        ctx.save_for_backward(input, weight1, bias1, pre_gelu, hidden, weight2, bias2)
        return dense(hidden, weight2, bias2, False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        input, weight1, bias1, pre_gelu, hidden, weight2, bias2 = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative must see where it came from
            hidden = dense(input, weight1, bias1, True)
        needs = ctx.needs_input_grad
        grad_hidden, *second = gradients(
            grad_output, hidden, weight2, bias2, None, (True, needs[3], needs[4])
        )
        assert grad_hidden is not None
        return *gradients(grad_hidden, input, weight1, bias1, pre_gelu, needs[:3]), *second


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`input @ weight.T + bias`."""
    return linear(*_cast_if_autocast_enabled(input, weight, bias))


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    """`input @ weight.T`."""
    return fused_dense_function(input, weight, None)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    """Two linear layers with the tanh form of GELU between them."""
    input, weight1, bias1, weight2, bias2 = _cast_if_autocast_enabled(input, weight1, bias1, weight2, bias2)
    return linear(dense(input, weight1, bias1, True), weight2, bias2)


def _parameters(
    in_features: int, out_features: int, bias: bool, **options: Any
) -> tuple[nn.Parameter, nn.Parameter | None]:
    weight = nn.Parameter(torch.empty(out_features, in_features, **options))
    return weight, nn.Parameter(torch.empty(out_features, **options)) if bias else None


def _initialize(weight: Tensor, bias: Tensor | None) -> None:
    """Draw the values that `nn.Linear` draws from the same seed."""
    nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        bound = 1 / math.sqrt(weight.shape[1]) if weight.shape[1] else 0
        nn.init.uniform_(bias, -bound, bound)


class FusedDense(nn.Module):
    """Computes what `torch.nn.Linear` does, and loads its `state_dict`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = _parameters(in_features, out_features, bias, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_function(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )


class FusedDenseGeluDense(nn.Module):
    """A transformer's MLP: `Linear`, `GELU(approximate="tanh")`, `Linear`."""

    def __init__(
        self,
        in_features: int,
        intermediate_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.intermediate_features = in_features, intermediate_features
        self.out_features = out_features
        options = {"device": device, "dtype": dtype}
        self.weight1, self.bias1 = _parameters(in_features, intermediate_features, bias, **options)
        self.weight2, self.bias2 = _parameters(intermediate_features, out_features, bias, **options)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize(self.weight1, self.bias1)
        _initialize(self.weight2, self.bias2)

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_gelu_dense_function(input, self.weight1, self.bias1, self.weight2, self.bias2)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, intermediate_features={self.intermediate_features}, "
            f"out_features={self.out_features}, bias={self.bias1 is not None}"
        )
