"""Rotary position embedding.

With a table of width w, channel i turns together with channel i + w / 2, and channels from w on are
copied. A table may have more positions than the input needs. The output has the input's dtype.
"""

from typing import Any

from torch import Tensor

from apex._ops.autograd import ApexFunction, Gradients, one_per_input
from apex._ops.rope import rope, rope_2d


def _sines(sin_: Tensor | None) -> Tensor:
    if sin_ is None:  # the op would take the cosines for angles
        raise RuntimeError("sin_ is None, but must be a tensor")
    return sin_


def fused_apply_rotary_pos_emb(t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Tensor:
    """Rotate `t` [sequence, batch, heads, channels] by the angles `freqs` [sequence, 1, 1, width].

    `transpose_output_memory` keeps the shape, but lays the output out with the batch outermost.
    """
    return rope(t, freqs, None, None, transpose_output_memory, False)


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """As `fused_apply_rotary_pos_emb`, given the cosines and sines of the angles."""
    return rope(t, cos_, _sines(sin_), None, transpose_output_memory, False)


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Rotate packed sequences `t` [tokens, heads, channels], which start at the offsets `cu_seqlens`.

    Positions restart with each sequence. Tokens past `cu_seqlens[-1]` are passed through.
    """
    return rope(t, freqs, None, cu_seqlens, False, False)


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Rotate image patches `t` [batch, img_h * img_w, heads, channels].

    The first half of the channels follows the patch's row and the second its column, through tables of
    shape [1, rows or columns, 1, channels / 2].
    """
    return rope_2d(t, cos_h, sin_h, cos_w, sin_w, img_h, img_w, False)


class _RoPEFunction(ApexFunction):
    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        return one_per_input(ctx, rope.backward(ctx, grad_output))


class FusedRoPEFunc(_RoPEFunction):
    @staticmethod
    def forward(ctx: Any, t: Tensor, freqs: Tensor, transpose_output_memory: bool = False) -> Tensor:
        return rope.forward(ctx, t, freqs, None, None, transpose_output_memory, False)


class FusedRoPECachedFunc(_RoPEFunction):
    @staticmethod
    def forward(
        ctx: Any, t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
    ) -> Tensor:
        return rope.forward(ctx, t, cos_, _sines(sin_), None, transpose_output_memory, False)


class FusedRoPETHDFunc(ApexFunction):
    @staticmethod
    def forward(ctx: Any, t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
        return rope.forward(ctx, t, freqs, None, cu_seqlens, False, False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        grad_t, grad_freqs, _, _ = rope.backward(ctx, grad_output)
        return grad_t, None, grad_freqs


class FusedRoPE2DFunc(ApexFunction):
    @staticmethod
    def forward(
        ctx: Any,
        t: Tensor,
        img_h: int,
        img_w: int,
        cos_h: Tensor,
        sin_h: Tensor,
        cos_w: Tensor,
        sin_w: Tensor,
    ) -> Tensor:
        return rope_2d.forward(ctx, t, cos_h, sin_h, cos_w, sin_w, img_h, img_w, False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        grad_t, *grad_tables = rope_2d.backward(ctx, grad_output)
        return grad_t, None, None, *grad_tables
