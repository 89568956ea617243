"""The top-level modules that stand in for Apex's CUDA extensions, called as their clients call them."""

import fused_layer_norm_cuda as norms
import pytest
import scaled_masked_softmax_cuda
import scaled_softmax_cuda
import scaled_upper_triang_masked_softmax_cuda
import torch
import torch.nn.functional as F

SHAPE, EPS = (3, 8), 1e-3


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close([x.double() for x in actual], list(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", ["plain", "padding", "causal"])
def test_softmax_modules(kind):
    torch.manual_seed(0)
    scores, grad = torch.randn(2, 2, 4, 6, 6).bfloat16()
    padding = (torch.rand(2, 1, 6, 6) < 0.3).triu(1)
    module, mask_argument, hidden = {
        "plain": (scaled_softmax_cuda, (), torch.tensor(False)),
        "padding": (scaled_masked_softmax_cuda, (padding,), padding),
        "causal": (scaled_upper_triang_masked_softmax_cuda, (), torch.ones(6, 6).triu(1).bool()),
    }[kind]
    scale, grad_before = torch.tensor([0.5])[0], grad.clone()
    output = module.forward(scores, *mask_argument, scale)
    grad_input = module.backward(grad, output, scale)

    wide = scores.double().requires_grad_()
    expected = (wide * 0.5).masked_fill(hidden, -torch.inf).softmax(-1)
    assert_close([output, grad_input], [expected, *torch.autograd.grad(expected, wide, grad.double())], 1e-2)
    assert output.dtype == grad_input.dtype == torch.bfloat16
    assert torch.equal(grad, grad_before)


def test_megatron_may_fuse_at_any_row_count():
    assert scaled_masked_softmax_cuda.get_batch_per_block(20, 20, 1, 4) == 1


def norm_case(parameter_count, rms):
    """The input, parameters and incoming gradient, then the output, statistics and gradients in float64."""
    torch.manual_seed(0)
    (input, grad), parameters = torch.randn(2, 2, 5, *SHAPE), [*torch.rand(parameter_count, *SHAPE) + 0.5]
    x, *wide = leaves = [tensor.double().requires_grad_() for tensor in (input, *parameters)]
    output = (F.rms_norm if rms else F.layer_norm)(x, SHAPE, *wide, eps=EPS)
    rows = x.reshape(10, -1)
    variance = rows.square().mean(1) if rms else rows.var(1, correction=0)
    stats = [*([] if rms else [rows.mean(1)]), (variance + EPS).rsqrt()]
    return input, parameters, grad, [output, *stats], torch.autograd.grad(output, leaves, grad.double())


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward", "parameter_count"),
    [
        ("forward", "backward", 0),
        ("forward_affine", "backward_affine", 2),
        ("forward_affine_mixed_dtypes", "backward_affine", 2),
        ("rms_forward", "rms_backward", 0),
        ("rms_forward_affine", "rms_backward_affine", 1),
        ("rms_forward_affine_mixed_dtypes", "rms_backward_affine", 1),
    ],
)
def test_norm_module(forward, backward, parameter_count, memory_efficient):
    input, parameters, grad, expected, expected_gradients = norm_case(parameter_count, "rms" in forward)
    output, *stats = results = getattr(norms, forward)(input, SHAPE, *parameters, EPS)
    assert_close(results, expected)
    if memory_efficient and len(stats) == 2:
        stats[0] = None  # Apex does not keep the mean
    saved = output if memory_efficient else input
    gradients = getattr(norms, backward)(grad, *stats, saved, SHAPE, *parameters, EPS, memory_efficient)
    assert_close(gradients if parameters else [gradients], expected_gradients)


def test_norm_module_with_mixed_dtypes():
    input, parameters, grad, expected, expected_gradients = norm_case(2, rms=False)
    parameters = [parameter.half() for parameter in parameters]
    assert norms.forward_affine(input, SHAPE, *parameters, EPS)[0].dtype == torch.float32
    output, *stats = norms.forward_affine_mixed_dtypes(input, SHAPE, *parameters, EPS)
    gradients = norms.backward_affine(grad.half(), *stats, input, SHAPE, *parameters, EPS)
    assert [x.dtype for x in (output, *gradients)] == [torch.half, torch.float, torch.half, torch.half]
    assert_close([output, *gradients], [expected[0], *expected_gradients], 3e-3)


def test_norm_backward_from_the_input_needs_the_mean():
    input = torch.randn(2, *SHAPE)
    with pytest.raises(RuntimeError, match="mean is None"):
        norms.backward(input, None, torch.ones(2), input, SHAPE, EPS)
