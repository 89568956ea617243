"""Each family on more than 2^31 elements: the rows on both sides of that index, and the last, are right.

Each test needs about 9 GB. To stay there, the gradient coming in is the input, and the forward's output is freed first.
"""

import oracle
import pytest
import torch
import torch.nn.functional as F

from apex.fused_dense import fused_dense_function
from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine
from apex.transformer.functional import fused_apply_rotary_pos_emb
from apex.transformer.functional.fused_softmax import scaled_masked_softmax

pytestmark = pytest.mark.slow

DTYPE, WIDTH = torch.bfloat16, 1024
ROWS = 2**31 // WIDTH + 64
CHECKED = torch.cat((torch.arange(8), torch.arange(ROWS - 72, ROWS)))


def huge():
    """Random in the checked rows alone, which is quick, and lets no other row pass for one of them."""
    tensor = torch.zeros(ROWS, WIDTH, dtype=DTYPE)
    tensor[CHECKED] = oracle.randn(len(CHECKED), WIDTH, dtype=DTYPE)
    return tensor


def check(ours, exact, *parameters, through=torch.float32):
    """For an op whose backward does not keep the output. A row of zeros adds to no parameter's gradient."""
    x = huge().requires_grad_()
    wide = [tensor.detach().double().requires_grad_() for tensor in (x.detach()[CHECKED], *parameters)]
    output, expected = ours(x, *parameters), exact(*wide)
    oracle.assert_close(output.detach()[CHECKED], expected)
    edge, grad = torch.autograd.graph.get_gradient_edge(output), x.detach()
    del output
    grad_x, *gradients = torch.autograd.grad([edge], (x, *parameters), [grad])
    exact_gradients = torch.autograd.grad(expected, wide, wide[0].detach())
    for actual, wanted in zip((grad_x[CHECKED], *gradients), exact_gradients, strict=True):
        oracle.assert_close(actual, wanted, through)


def parameter(*shape):
    return oracle.randn(*shape, dtype=DTYPE, grad=True)


def test_layer_norm():
    options = (WIDTH,), 1e-5
    ours, exact = lambda *a: fused_layer_norm_affine(*a, *options), lambda *a: oracle.layer_norm(*a, *options)
    check(ours, exact, parameter(WIDTH), parameter(WIDTH))


def test_rms_norm():
    options = (WIDTH,), 1e-5
    ours, exact = lambda *a: fused_rms_norm_affine(*a, *options), lambda *a: oracle.rms_norm(*a, *options)
    check(ours, exact, parameter(WIDTH))


def test_rope():
    freqs = torch.randn(ROWS // 8, 1, 1, 64)
    ours = lambda x: fused_apply_rotary_pos_emb(x.view(-1, 8, 16, 64), freqs).view(x.shape)
    exact = lambda x: oracle.rope(x.view(-1, 1, 16, 64), freqs[CHECKED // 8].double()).view(x.shape)
    check(ours, exact)


def test_softmax():
    x, mask = huge(), torch.rand(64, WIDTH) < 0.3
    rows = x[CHECKED].double()
    output = scaled_masked_softmax(x.view(-1, 64, WIDTH), mask, 0.7).view(x.shape)
    oracle.assert_close(output[CHECKED], oracle.softmax(rows, mask[CHECKED % 64], 0.7, False))
    del x
    y = output[CHECKED].double()
    gradient = torch.ops.apex.softmax_backward(output, output, 0.7, False)
    oracle.assert_close(gradient[CHECKED], 0.7 * y * (y - (y * y).sum(-1, keepdim=True)))


def test_dense():
    x, weight, bias = oracle.randn(ROWS, 2, dtype=DTYPE), parameter(WIDTH, 2), parameter(WIDTH)
    wide = [tensor.detach().double().requires_grad_() for tensor in (x[CHECKED], weight, bias)]
    with torch.no_grad():
        oracle.assert_close(fused_dense_function(x, weight, bias)[CHECKED], F.linear(*wide))
        output, pre_gelu = torch.ops.apex.dense(x, weight, bias, True)
    expected = F.gelu(F.linear(*wide), approximate="tanh")
    oracle.assert_close(output[CHECKED], expected, DTYPE)
    del output, pre_gelu

    # The huge tensor stands for both the gradient and GELU's input.
    grad = huge()
    z = grad[CHECKED].double().requires_grad_()
    (grad_z,) = torch.autograd.grad(F.gelu(z, approximate="tanh"), z, z.detach())
    with torch.no_grad():
        grad_x, *gradients = torch.ops.apex.dense_backward(grad, x, weight, grad, [True] * 3)
    exact_gradients = torch.autograd.grad(F.linear(*wide), wide, grad_z)
    for actual, wanted in zip((grad_x[CHECKED], *gradients), exact_gradients, strict=True):
        oracle.assert_close(actual, wanted, DTYPE)
