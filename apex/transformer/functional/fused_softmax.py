"""Scale, mask and softmax in one pass over attention scores.

A mask is bool or uint8, broadcasts to the scores, and is true where a key is hidden. A hidden key gets
probability exactly 0, so a query that sees no key gets a row of zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from apex._autocast_utils import autocasts, output_dtype
from apex._backends import portable
from apex._ops.autograd import ApexFunction, Gradients, one_per_input
from apex._ops.checks import shape_error
from apex._ops.softmax import MASK_DTYPES, softmax
from apex.transformer.enums import AttnMaskType

MaskFunction = Callable[[Tensor, Tensor], Tensor]


def _softmax(inputs: Tensor, mask: Tensor | None, scale: float | None, causal: bool) -> Tensor:
    if autocasts(inputs):
        inputs = inputs.to(output_dtype("softmax", inputs))
    return softmax(inputs, mask, 1.0 if scale is None else float(scale), causal)


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """`softmax(inputs * scale)` over the keys that `mask` leaves visible."""
    return _softmax(inputs, mask, scale, False)


generic_scaled_masked_softmax = scaled_masked_softmax


def scaled_upper_triang_masked_softmax(inputs: Tensor, _: Tensor | None, scale: float) -> Tensor:
    """`softmax(inputs * scale)` over the keys up to each query's own; the last query sees them all."""
    return _softmax(inputs, None, scale, True)


class _SoftmaxFunction(ApexFunction):
    @staticmethod
    def backward(ctx: Any, output_grads: Tensor) -> Gradients:
        return one_per_input(ctx, softmax.backward(ctx, output_grads))


class ScaledMaskedSoftmax(_SoftmaxFunction):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        return softmax.forward(ctx, inputs, mask, float(scale), False)


class GenericScaledMaskedSoftmax(ScaledMaskedSoftmax):
    pass


class ScaledSoftmax(_SoftmaxFunction):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return softmax.forward(ctx, inputs, None, float(scale), False)


class ScaledUpperTriangMaskedSoftmax(_SoftmaxFunction):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: float) -> Tensor:
        return softmax.forward(ctx, inputs, None, float(scale), True)


class FusedScaleMaskSoftmax(nn.Module):
    """Softmax over attention scores [batch, heads, queries, keys].

    It is fused, at every shape, if `scaled_masked_softmax_fusion` and one of the 16-bit flags are set and
    the mask is bool, uint8 or None. Otherwise `mask_func(scores, mask)` decides what a mask means, and
    `softmax_in_fp32` whether 16-bit scores are widened first.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: AttnMaskType,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 are both set, but at most one may be")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError(f"scale is {scale}, which needs softmax_in_fp32=True")
        if scaled_masked_softmax_fusion and not isinstance(attn_mask_type, AttnMaskType):
            raise ValueError(
                f"attn_mask_type is {attn_mask_type!r}, but must be an apex.transformer.enums.AttnMaskType"
            )
        self.input_in_fp16 = input_in_fp16
        self.input_in_bf16 = input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        if input.dim() != 4:
            raise shape_error("input", input, "be [batch, heads, queries, keys]")
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        fusable_mask = mask is None or mask.dtype in MASK_DTYPES
        return bool(self.scaled_masked_softmax_fusion and self.input_in_float16 and fusable_mask)

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        return _softmax(input, mask, self.scale, self.attn_mask_type is AttnMaskType.causal)

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        widen = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widen else input
        if self.scale is not None:
            scores = scores * self.scale
        if mask is not None:
            probabilities = self.mask_func(scores, mask).softmax(-1)
        # By name, since without fusion Megatron's own enum is accepted too.
        elif getattr(self.attn_mask_type, "name", None) == "causal":
            future = portable.future_keys(scores)
            probabilities = scores.masked_fill(future, -torch.inf).softmax(-1).masked_fill(future, 0.0)
        else:
            probabilities = scores.softmax(-1)
        if widen:
            return probabilities.to(torch.float16 if self.input_in_fp16 else torch.bfloat16)
        return probabilities

    @staticmethod
    def get_batch_per_block(sq: int, sk: int, b: int, np: int) -> int:
        """The number that callers make their row counts a multiple of. Here any count will do."""
        return 1


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """A `FusedScaleMaskSoftmax` with a padding mask."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: MaskFunction,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__(
            input_in_fp16,
            input_in_bf16,
            AttnMaskType.padding,
            scaled_masked_softmax_fusion,
            mask_func,
            softmax_in_fp32,
            scale,
        )
