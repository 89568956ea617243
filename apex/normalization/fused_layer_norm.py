"""LayerNorm and RMSNorm as modules, functions and `torch.autograd.Function` classes.

`memory_efficient` keeps the output for backward in place of the input, which saves an activation
when the next layer keeps that output too.
"""

import numbers
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.types import Device

from apex._autocast_utils import _cast_if_autocast_enabled, autocasts, output_dtype
from apex._ops.autograd import ApexFunction, Gradients, one_per_input
from apex._ops.norm import apply_norm, norm

Shape = int | Sequence[int]


def _dtype_of(weight: Tensor | None, input: Tensor) -> torch.dtype:
    return input.dtype if weight is None else weight.dtype


def _normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float,
    memory_efficient: bool,
    rms: bool,
    dtype: torch.dtype,
) -> Tensor:
    if autocasts(input):
        dtype = output_dtype("rms_norm" if rms else "layer_norm", input)
        if input.device.type == "cuda":  # backward then keeps 16 bits, as in Apex; weights need no copy
            (input,) = _cast_if_autocast_enabled(input)
    return apply_norm(None, input, weight, bias, shape, eps, rms, dtype, memory_efficient)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """LayerNorm without parameters."""
    return _normalize(input, None, None, normalized_shape, eps, memory_efficient, False, input.dtype)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm that returns the input's dtype."""
    return _normalize(input, weight, bias, normalized_shape, eps, memory_efficient, False, input.dtype)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm that returns the weight's dtype."""
    dtype = _dtype_of(weight, input)
    return _normalize(input, weight, bias, normalized_shape, eps, memory_efficient, False, dtype)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMSNorm without a weight."""
    return _normalize(input, None, None, normalized_shape, eps, memory_efficient, True, input.dtype)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMSNorm that returns the weight's dtype, as T5's own norm does."""
    dtype = _dtype_of(weight, input)
    return _normalize(input, weight, None, normalized_shape, eps, memory_efficient, True, dtype)


mixed_dtype_fused_rms_norm_affine = fused_rms_norm_affine


def manual_rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float) -> Tensor:
    """Apex's fallback for tensors off the GPU, which here is the same fused op."""
    return fused_rms_norm_affine(input, weight, normalized_shape, eps)


class _NormFunction(ApexFunction):
    # Megatron finds `memory_efficient` by inspecting `forward`, so it must stay a named parameter.
    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return one_per_input(ctx, norm.backward(ctx, grad_output))


class FusedLayerNormFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return apply_norm(ctx, input, None, None, normalized_shape, eps, False, input.dtype, memory_efficient)


class FusedLayerNormAffineFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return apply_norm(
            ctx, input, weight, bias, normalized_shape, eps, False, input.dtype, memory_efficient
        )


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        dtype = _dtype_of(weight, input)
        return apply_norm(ctx, input, weight, bias, normalized_shape, eps, False, dtype, memory_efficient)


class FusedRMSNormFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return apply_norm(ctx, input, None, None, normalized_shape, eps, True, input.dtype, memory_efficient)


class FusedRMSNormAffineFunction(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        dtype = _dtype_of(weight, input)
        return apply_norm(ctx, input, weight, None, normalized_shape, eps, True, dtype, memory_efficient)


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    pass


class _FusedNorm(nn.Module):
    _parameter_names: tuple[str, ...]

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape: Any = (
            (normalized_shape,) if isinstance(normalized_shape, numbers.Integral) else normalized_shape
        )
        self.normalized_shape: Any = torch.Size(shape)  # a list to TorchScript
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in self._parameter_names:
            data = (
                torch.empty(self.normalized_shape, device=device, dtype=dtype) if elementwise_affine else None
            )
            self.register_parameter(name, None if data is None else nn.Parameter(data))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            for name, value in zip(self._parameter_names, (1.0, 0.0), strict=False):
                nn.init.constant_(getattr(self, name), value)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_FusedNorm):
    """`torch.nn.LayerNorm` in one pass over memory. The output has the input's dtype."""

    _parameter_names = ("weight", "bias")
    if TYPE_CHECKING:  # TorchScript would refuse the None of a layer without parameters
        weight: Tensor
        bias: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return _scripted_layer_norm(input, self.weight, self.bias, self.normalized_shape, self.eps, False)
        # Not through `fused_layer_norm_affine`, which MindSpeed replaces with one of fewer parameters.
        shape, efficient = self.normalized_shape, self.memory_efficient
        return _normalize(input, self.weight, self.bias, shape, self.eps, efficient, False, input.dtype)


class FusedRMSNorm(_FusedNorm):
    """`torch.nn.RMSNorm` in one pass over memory. The output has the weight's dtype, if there is one."""

    _parameter_names = ("weight",)
    weight: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return fused_rms_norm_affine(
            input, self.weight, self.normalized_shape, self.eps, self.memory_efficient
        )


class _MixedFusedNorm(_FusedNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,  # ignored: Megatron-DeepSpeed passes `sequence_parallel`
    ) -> None:
        if "elementwise_affine" in kwargs:
            if not kwargs["elementwise_affine"]:
                raise RuntimeError(
                    f"{type(self).__name__} needs a weight: elementwise_affine cannot be False"
                )
            warnings.warn(
                f"{type(self).__name__} is always affine and ignores elementwise_affine", stacklevel=2
            )
        super().__init__(normalized_shape, eps, True, memory_efficient, device=device, dtype=dtype)


class MixedFusedLayerNorm(_MixedFusedNorm, FusedLayerNorm):
    """A `FusedLayerNorm` whose output has the weight's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return _scripted_layer_norm(input, self.weight, self.bias, self.normalized_shape, self.eps, True)
        return mixed_dtype_fused_layer_norm_affine(
            input, self.weight, self.bias, self.normalized_shape, self.eps, self.memory_efficient
        )


class MixedFusedRMSNorm(_MixedFusedNorm, FusedRMSNorm):
    """A `FusedRMSNorm` that always has a weight, and so always returns its dtype."""


def _scripted_layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int], eps: float, mixed: bool
) -> Tensor:
    """What TorchScript runs, since it can compile neither the op layer nor the portable back end."""
    if weight is None or bias is None or weight.dtype == input.dtype:
        return nn.functional.layer_norm(input, shape, weight, bias, eps)
    wide = torch.promote_types(input.dtype, weight.dtype)
    output = nn.functional.layer_norm(input.to(wide), shape, weight.to(wide), bias.to(wide), eps)
    return output.to(weight.dtype if mixed else input.dtype)
