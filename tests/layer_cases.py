"""One small call of every public layer, function and Function class, for tests that treat them all alike."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from apex import fused_dense as dense
from apex.contrib.layer_norm import layer_norm as fast
from apex.normalization import fused_layer_norm as norm
from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import fused_rope as rope
from apex.transformer.functional import fused_softmax as softmax

WIDTH = 8


class Call(nn.Module):
    """A function as a module, which is what export and tracing take."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@dataclass
class Case:
    make_module: Callable  # () -> a module or a function
    make_inputs: Callable  # size -> tensors

    def module(self, dtype=torch.float32, device="cpu"):
        torch.manual_seed(0)
        module = self.make_module()
        if not isinstance(module, nn.Module):
            return Call(module)
        for parameter in module.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        return module.to(device, dtype)

    def inputs(self, dtype=torch.float32, device="cpu", size=5, seed=0):
        """`size` sets the number of rows, tokens or keys. Every floating input requires a gradient."""
        torch.manual_seed(seed + 1)
        return tuple(
            tensor.to(device, dtype).requires_grad_() if tensor.is_floating_point() else tensor.to(device)
            for tensor in self.make_inputs(size)
        )


def rows(*parameter_shapes):
    return lambda size: (torch.randn(size, 2, WIDTH), *(torch.rand(s) + 0.5 for s in parameter_shapes))


def scores(size):
    return (torch.randn(2, 1, 3, size),)


def masked_scores(size):
    mask = torch.rand(2, 1, 3, size) < 0.3
    mask[0, 0, 1] = True  # a query that sees no key
    return *scores(size), mask


def tokens(tables):
    return lambda size: (torch.randn(size, 2, 1, 6), *(torch.randn(size + 2, 1, 1, 4) for _ in range(tables)))


def packed_tokens(size):
    cu_seqlens = torch.tensor([0, 2, 2, size - 1], dtype=torch.int32)
    return torch.randn(size, 2, 6), cu_seqlens, torch.randn(16, 1, 1, 4)


def image(size):
    return torch.randn(size, 6, 1, 4), *(torch.randn(1, 4, 1, 2) for _ in range(4))


def mask_func(scores, mask):  # the pickles in stored/ refer to this by name
    return scores.masked_fill(mask, -10000.0)


def softmax_module(mask_type, fusion):
    return softmax.FusedScaleMaskSoftmax(False, fusion, mask_type, fusion, mask_func, True, 0.7)


def without_mask(module):
    return lambda scores: module(scores, None)


def function(call, make_inputs):
    return Case(lambda: call, make_inputs)


PLAIN, WEIGHTED, AFFINE = rows(), rows(WIDTH), rows(WIDTH, WIDTH)
LINEAR, MLP = rows((3, WIDTH), 3), rows((6, WIDTH), 6, (3, 6), 3)

MODULES = {
    "FusedLayerNorm": Case(lambda: norm.FusedLayerNorm(WIDTH), PLAIN),
    "FusedLayerNorm-2d-plain": Case(lambda: norm.FusedLayerNorm((2, WIDTH), elementwise_affine=False), PLAIN),
    "FusedLayerNorm-efficient": Case(lambda: norm.FusedLayerNorm(WIDTH, memory_efficient=True), PLAIN),
    "FusedRMSNorm": Case(lambda: norm.FusedRMSNorm(WIDTH), PLAIN),
    "FusedRMSNorm-efficient": Case(lambda: norm.FusedRMSNorm(WIDTH, memory_efficient=True), PLAIN),
    "MixedFusedLayerNorm": Case(lambda: norm.MixedFusedLayerNorm(WIDTH), PLAIN),
    "MixedFusedRMSNorm": Case(lambda: norm.MixedFusedRMSNorm(WIDTH), PLAIN),
    "FastLayerNorm": Case(lambda: fast.FastLayerNorm(WIDTH), PLAIN),
    "FusedDense": Case(lambda: dense.FusedDense(WIDTH, 3), PLAIN),
    "FusedDenseGeluDense": Case(lambda: dense.FusedDenseGeluDense(WIDTH, 6, 3), PLAIN),
    "FusedScaleMaskSoftmax": Case(lambda: softmax_module(AttnMaskType.causal, True), masked_scores),
    "FusedScaleMaskSoftmax-unfused": Case(lambda: without_mask(softmax_module(AttnMaskType.causal, False)), scores),
    "GenericFusedScaleMaskSoftmax": Case(lambda: softmax.GenericFusedScaleMaskSoftmax(True, False, True, mask_func, False, None), masked_scores),
}  # fmt: skip

FUNCTIONS = {
    "fused_layer_norm": function(lambda x: norm.fused_layer_norm(x, (WIDTH,)), PLAIN),
    "fused_layer_norm_affine": function(lambda x, w, b: norm.fused_layer_norm_affine(x, w, b, w.shape), AFFINE),
    "mixed_dtype_fused_layer_norm_affine": function(lambda x, b: norm.mixed_dtype_fused_layer_norm_affine(x, None, b, WIDTH), WEIGHTED),
    "fused_rms_norm": function(lambda x: norm.fused_rms_norm(x, x.shape[-1:], 1e-5, True), PLAIN),
    "fused_rms_norm_affine": function(lambda x, w: norm.fused_rms_norm_affine(x, w, [WIDTH]), WEIGHTED),
    "fused_dense_function": function(dense.fused_dense_function, LINEAR),
    "dense_no_bias_function": function(dense.dense_no_bias_function, rows((3, WIDTH))),
    "fused_dense_gelu_dense_function": function(dense.fused_dense_gelu_dense_function, MLP),
    "scaled_masked_softmax": function(lambda x, mask: softmax.scaled_masked_softmax(x, mask, 0.7), masked_scores),
    "scaled_upper_triang_masked_softmax": function(lambda x: softmax.scaled_upper_triang_masked_softmax(x, None, 0.7), scores),
    "fused_apply_rotary_pos_emb": function(rope.fused_apply_rotary_pos_emb, tokens(1)),
    "fused_apply_rotary_pos_emb_cached": function(lambda *a: rope.fused_apply_rotary_pos_emb_cached(*a, True), tokens(2)),
    "fused_apply_rotary_pos_emb_thd": function(rope.fused_apply_rotary_pos_emb_thd, packed_tokens),
    "fused_apply_rotary_pos_emb_2d": function(lambda t, *a: rope.fused_apply_rotary_pos_emb_2d(t, 2, 3, *a), image),
}  # fmt: skip

# Each Function class, how `apply` is called, and on what.
APPLICATIONS = {
    norm.FusedLayerNormFunction: (lambda f, x: f.apply(x, (WIDTH,), 1e-5), PLAIN),
    norm.FusedLayerNormAffineFunction: (lambda f, *a: f.apply(*a, (WIDTH,), 1e-5, True), AFFINE),
    norm.FusedLayerNormAffineMixedDtypesFunction: (lambda f, *a: f.apply(*a, (WIDTH,), 1e-5), AFFINE),
    norm.FusedRMSNormFunction: (lambda f, x: f.apply(x, (WIDTH,), 1e-5, False), PLAIN),
    norm.FusedRMSNormAffineFunction: (lambda f, *a: f.apply(*a, (WIDTH,), 1e-5), WEIGHTED),
    norm.FusedRMSNormAffineMixedDtypesFunction: (lambda f, *a: f.apply(*a, (WIDTH,), 1e-5, True), WEIGHTED),
    fast.FastLayerNormFN: (lambda f, *a: f.apply(*a, 1e-5), AFFINE),
    dense.FusedDenseFunc: (lambda f, *a: f.apply(*a), LINEAR),
    dense.DenseNoBiasFunc: (lambda f, *a: f.apply(*a), rows((3, WIDTH))),
    dense.FusedDenseGeluDenseFunc: (lambda f, *a: f.apply(*a), MLP),
    softmax.ScaledMaskedSoftmax: (lambda f, *a: f.apply(*a, 0.7), masked_scores),
    softmax.GenericScaledMaskedSoftmax: (lambda f, *a: f.apply(*a, 2), masked_scores),
    softmax.ScaledSoftmax: (lambda f, x: f.apply(x, 0.7), scores),
    softmax.ScaledUpperTriangMaskedSoftmax: (lambda f, x: f.apply(x[:, 0], 0.7), scores),
    rope.FusedRoPEFunc: (lambda f, *a: f.apply(*a, True), tokens(1)),
    rope.FusedRoPECachedFunc: (lambda f, *a: f.apply(*a), tokens(2)),
    rope.FusedRoPETHDFunc: (lambda f, *a: f.apply(*a), packed_tokens),
    rope.FusedRoPE2DFunc: (lambda f, t, *a: f.apply(t, 2, 3, *a), image),
}


def application(function_class, like):
    apply, make_inputs = APPLICATIONS[like]
    return function(lambda *inputs: apply(function_class, *inputs), make_inputs)


CLASSES = {cls.__name__: application(cls, like=cls) for cls in APPLICATIONS}
CASES = MODULES | FUNCTIONS | CLASSES
