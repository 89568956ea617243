"""A wrong shape, dtype or device names the argument, what it got and what it wants.

The checks come before the choice of a back end, so the messages are the same on all of them.
"""

import pytest
import torch
from expecttest import assert_expected_inline
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32
from torch import ones

from apex.contrib.layer_norm import FastLayerNorm
from apex.fused_dense import FusedDense, FusedDenseGeluDense, fused_dense_function
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.normalization.fused_layer_norm import fused_layer_norm, fused_layer_norm_affine
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import FusedScaleMaskSoftmax
from apex.transformer.functional import fused_apply_rotary_pos_emb as rope
from apex.transformer.functional import fused_apply_rotary_pos_emb_2d as rope_2d
from apex.transformer.functional import fused_apply_rotary_pos_emb_cached as rope_cached
from apex.transformer.functional import fused_apply_rotary_pos_emb_thd as rope_thd
from apex.transformer.functional.fused_softmax import scaled_masked_softmax

ops = torch.ops.apex


def errors(*calls):
    """A line for each `(function, *arguments)`."""
    lines = []
    for function, *arguments in calls:
        with pytest.raises(RuntimeError) as caught:
            function(*arguments)
        lines.append(f"{caught.value}\n")
    return "".join(lines)


def test_norms():
    x = ones(2, 4)
    assert_expected_inline(
        errors(
            (FusedLayerNorm(5), x),
            (FusedRMSNorm((3, 2, 4)), x),
            (FastLayerNorm(2), x),  # Apex would reshape it to [4, 2]
            (FusedLayerNorm(4, memory_efficient=True), ones(2, 3)),
            (FusedLayerNorm(4), x.long()),
            (FusedLayerNorm(4), x.to_sparse()),
            (FusedLayerNorm(4, device="meta"), x),
            (fused_layer_norm, x, ()),
            (fused_layer_norm_affine, x, ones(3), None, 4),
            (fused_layer_norm_affine, x, ones(4), ones(1, 4), 4),
            (fused_layer_norm_affine, x, ones(4).int(), None, 4),
            (ops.norm, x, None, ones(4), [4], 1e-5, True, x.dtype),
            (ops.norm, x, None, None, [4], 1e-5, True, torch.int8),
            (ops.norm, x, None, None, [4], 1e-5, True, torch.float64),
            (ops.norm, None, ones(4), None, [4], 1e-5, True, x.dtype),
        ),
        """\
input has shape [2, 4], but must end in normalized_shape [5]
input has shape [2, 4], but must end in normalized_shape [3, 2, 4]
input has shape [2, 4], but must end in normalized_shape [2]
input has shape [2, 3], but must end in normalized_shape [4]
input has dtype torch.int64, but must be float16, bfloat16, float32 or float64
input is a torch.sparse_coo tensor, but must be a dense one
input is on cpu, but other arguments are on meta
normalized_shape is empty, but must have at least one dimension
weight has shape [3], but must have shape [4]
bias has shape [1, 4], but must have shape [4]
weight has dtype torch.int32, but must be float16, bfloat16, float32 or float64
bias is a tensor, but must be None for RMSNorm
the output has dtype torch.int8, but must be float16, bfloat16, float32 or float64
the output has dtype torch.float64, but then an argument must have it too
input is None, but must be a tensor
""",
    )


def test_norm_backward():
    def call(saved=None, stats=None, wanted=(False, False), x=ones(2, 4)):  # noqa: B008
        saved, stats = x if saved is None else saved, ones(1, 2) if stats is None else stats
        return ops.norm_backward, x, saved, stats, None, None, [4], True, False, x.dtype, wanted

    assert_expected_inline(
        errors(
            call(saved=ones(3, 4)),
            call(saved=ones(2, 4).half()),
            call(stats=ones(2, 2)),
            call(stats=ones(1, 2).half()),
            call(x=ones(2, 4).double()),
            call(wanted=(True, False)),
        ),
        """\
saved has shape [3, 4], but must have shape [2, 4]
saved has dtype torch.float16, but must be torch.float32
stats has shape [2, 2], but must have shape [1, 2]
stats has dtype torch.float16, but must be torch.float64 or torch.float32
stats has dtype torch.float32, but must be torch.float64
wanted is [True, False], but must flag weight and bias, each only if given
""",
    )


def test_softmax():
    x, mask = ones(2, 1, 3, 4), ones(2, 1, 3, 4).bool()
    assert_expected_inline(
        errors(
            (FusedScaleMaskSoftmax(True, False, AttnMaskType.causal, True, None, True, None), x[0], None),
            (scaled_masked_softmax, ones(4), None, 1.0),
            (scaled_masked_softmax, x.int(), None, 1.0),
            (scaled_masked_softmax, x, mask.float(), 1.0),
            (scaled_masked_softmax, x, mask.mT, 1.0),
            (scaled_masked_softmax, x, mask[None], 1.0),
            (scaled_masked_softmax, x, mask.to("meta"), 1.0),
            (ops.softmax_backward, x, x[:1], 1.0, False),
            (ops.softmax_backward, x, x.half(), 1.0, False),
        ),
        """\
input has shape [1, 3, 4], but must be [batch, heads, queries, keys]
input has shape [4], but must be [..., queries, keys]
input has dtype torch.int32, but must be float16, bfloat16, float32 or float64
mask has dtype torch.float32, but must be torch.bool or torch.uint8
mask has shape [2, 1, 4, 3], but must broadcast to the input's [2, 1, 3, 4]
mask has shape [1, 2, 1, 3, 4], but must broadcast to the input's [2, 1, 3, 4]
input is on cpu, but other arguments are on meta
output has shape [1, 1, 3, 4], but must have shape [2, 1, 3, 4]
output has dtype torch.float16, but must be torch.float32
""",
    )


def test_rope():
    t, table, halves = ones(6, 2, 3, 8), ones(6, 1, 1, 8), [ones(1, 2, 1, 4)] * 4
    packed = lambda *bounds: (rope_thd, ones(9, 3, 8), torch.tensor(bounds), table)
    assert_expected_inline(
        errors(
            (rope, t[0], table),
            (rope, t.int(), table),
            (rope, t, table[:5]),
            (rope, t, table.flatten(1)),
            (rope, t, table[..., :7]),
            (rope, t[..., :6], table),
            (rope, t, table.long()),
            (rope_cached, t, table, table[..., :4]),
            (rope_thd, t, torch.tensor([0, 6]), table),
            packed(),
            packed(0.0, 6.0),
            packed(0, 5, 10),
            packed(0, 5, 4),
            packed(0, 7),
            (rope_2d, ones(2, 4, 3, 8), 2, 3, *halves),
            (rope_2d, ones(2, 4, 3, 8), -2, -2, *halves),
            (rope_2d, ones(2, 6, 3, 8), 2, 3, *halves),
        ),
        """\
t has shape [2, 3, 8], but must be [sequence, batch, heads, channels]
t has dtype torch.int32, but must be float16, bfloat16, float32 or float64
freqs has shape [5, 1, 1, 8], but must be [6 or more, 1, 1, width]
freqs has shape [6, 8], but must be [6 or more, 1, 1, width]
freqs has shape [6, 1, 1, 7], but must have an even width of at most t's 8 channels
freqs has shape [6, 1, 1, 8], but must have an even width of at most t's 6 channels
freqs has dtype torch.int64, but must be float16, bfloat16, float32 or float64
sin has shape [6, 1, 1, 4], but must have shape [6, 1, 1, 8]
t has shape [6, 2, 3, 8], but must be [tokens, heads, channels]
cu_seqlens has shape [0], but must be [sequences + 1]
cu_seqlens has dtype torch.float32, but must be torch.int32 or torch.int64
cu_seqlens runs from 0 to 10, but t has 9 tokens
cu_seqlens falls from 5 to 4, but must not decrease
cu_seqlens holds a sequence of 7 tokens, but the table has 6 positions
t has shape [2, 4, 3, 8], but must be [batch, 2 * 3, heads, a multiple of 4]
the image is -2 by -2, but neither side may be negative
cos_w has shape [1, 2, 1, 4], but must be [1, 3 or more, 1, 4]
""",
    )


def test_dense():
    x, weight = ones(2, 4), ones(3, 4)
    assert_expected_inline(
        errors(
            (FusedDense(5, 3), x),
            (FusedDenseGeluDense(5, 6, 3), x),
            (FusedDense(4, 3), x.half()),
            (FusedDense(4, 3), x.int()),
            (FusedDense(4, 3, device="meta"), x),
            (fused_dense_function, x, ones(4), None),
            (fused_dense_function, x, weight, ones(4)),
            (fused_dense_function, x, weight, ones(3).double()),
            (ops.dense_backward, ones(3, 3), x, weight, None, [True] * 3),
            (ops.dense_backward, ones(2, 3), x, weight, x, [True] * 3),
        ),
        """\
input has shape [2, 4], but must end in the weight's 5 in_features
input has shape [2, 4], but must end in the weight's 5 in_features
weight has dtype torch.float32, but must be torch.float16
input has dtype torch.int32, but must be float16, bfloat16, float32 or float64
input is on cpu, but other arguments are on meta
weight has shape [4], but must be [out_features, in_features]
bias has shape [4], but must have shape [3]
bias has dtype torch.float64, but must be torch.float32
grad has shape [3, 3], but must have shape [2, 3]
pre_gelu has shape [2, 4], but must have shape [2, 3]
""",
    )


def test_weight_gradient():
    input, grad = ones(2, 4).half(), ones(2, 3).half()
    assert_expected_inline(
        errors(
            (wgrad_gemm_accum_fp32, input, grad.float(), ones(3, 4)),
            (wgrad_gemm_accum_fp32, input, ones(5, 3).half(), ones(3, 4)),
            (wgrad_gemm_accum_fp32, input, grad, ones(4, 3)),
            (wgrad_gemm_accum_fp32, input, grad, ones(3, 4).bfloat16()),
            (wgrad_gemm_accum_fp32, input, grad, ones(4).expand(3, 4)),
        ),
        """\
grad has dtype torch.float32, but must be torch.float16
grad has shape [5, 3], but must be [the input's 2 rows, out_features]
main_grad has shape [4, 3], but must have shape [3, 4]
main_grad has dtype torch.bfloat16, but must be torch.float16 or torch.float32
main_grad is expanded or overlaps itself, but must own each element it has
""",
    )
