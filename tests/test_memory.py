"""With contiguous rows, a call on the CPU needs no temporary anywhere near the size of its input."""

import pytest
import torch
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32

from apex.contrib.layer_norm import FastLayerNorm
from apex.fused_dense import FusedDense
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.transformer import functional
from apex.transformer.functional import fused_softmax
from benchmarks.memory import peak_of

SHAPE, DTYPE = (288, 4, 64, 256), torch.bfloat16  # 36 MB


def table(*shape):
    return torch.ones(shape)


CALLS = {
    "layer norm": lambda x: FusedLayerNorm(256, dtype=DTYPE)(x),
    "layer norm, float32 weight": lambda x: FusedLayerNorm(256)(x),
    "layer norm, two dimensions": lambda x: FusedLayerNorm((64, 256), dtype=DTYPE)(x),
    "layer norm, memory efficient": lambda x: FastLayerNorm(256, memory_efficient=True, dtype=DTYPE)(x),
    "rms norm": lambda x: FusedRMSNorm(256, dtype=DTYPE)(x),
    "padding softmax": lambda x: fused_softmax.scaled_masked_softmax(x, table(64, 256).triu(1).bool(), 0.5),
    "causal softmax": lambda x: fused_softmax.scaled_upper_triang_masked_softmax(x, None, 0.5),
    "rope": lambda x: functional.fused_apply_rotary_pos_emb(x, table(288, 1, 1, 128), True),
    "cached rope": lambda x: functional.fused_apply_rotary_pos_emb_cached(x, *table(2, 288, 1, 1, 256)),
    "packed rope": lambda x: functional.fused_apply_rotary_pos_emb_thd(x.flatten(0, 1), torch.tensor([0, 5]), table(288, 1, 1, 256)),
    "2d rope": lambda x: functional.fused_apply_rotary_pos_emb_2d(x, 2, 2, *table(4, 1, 2, 1, 128)),
}  # fmt: skip


def assert_allocates_only_its_results(call, x):
    sample = call(x[:2].requires_grad_())  # loads the code, which is resident too
    sample.backward(sample.detach())
    output, forward = peak_of(lambda: call(x.requires_grad_()))
    grad = torch.ones_like(output)
    _, backward = peak_of(lambda: torch.autograd.grad(output, x, grad))
    assert abs(forward - output.nbytes) < x.nbytes / 4 and abs(backward - x.nbytes) < x.nbytes / 4


@pytest.mark.parametrize("name", CALLS)
def test_contiguous_input(name):
    assert_allocates_only_its_results(CALLS[name], torch.ones(SHAPE, dtype=DTYPE))


@pytest.mark.parametrize("name", CALLS)
def test_rows_cut_from_a_wider_tensor(name):
    """As queries and keys are, from one projection."""
    assert_allocates_only_its_results(CALLS[name], torch.ones(*SHAPE[:2], 65, 256, dtype=DTYPE)[:, :, 1:])


def test_dense():
    assert_allocates_only_its_results(FusedDense(128, 8), torch.ones(*SHAPE[:3], 128))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_weight_gradient(dtype):
    input, grad, main_grad = (
        torch.ones(SHAPE, dtype=dtype),
        torch.ones(*SHAPE[:3], 8, dtype=dtype),
        torch.ones(8, 256),
    )
    wgrad_gemm_accum_fp32(input[:8], grad[:8], main_grad)
    assert peak_of(lambda: wgrad_gemm_accum_fp32(input, grad, main_grad))[1] < input.nbytes / 4
