import math

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, compare, dtypes, layouts, randn, seeds

from apex.contrib.layer_norm import FastLayerNorm
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization.fused_layer_norm import (
    fused_layer_norm_affine,
    fused_rms_norm_affine,
    mixed_dtype_fused_layer_norm_affine,
)

EPS = 1e-5
either_norm = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def check(target, rms, x, weight, bias, shape=None, memory_efficient=False, mixed=False, **options):
    shape = shape or x.shape[-1:]
    layer_norm = mixed_dtype_fused_layer_norm_affine if mixed else fused_layer_norm_affine
    if rms:
        ours = lambda x, w: fused_rms_norm_affine(x, w, shape, EPS, memory_efficient)
        return compare(target, ours, lambda x, w: oracle.rms_norm(x, w, shape, EPS), x, weight, **options)
    ours = lambda x, w, b: layer_norm(x, w, b, shape, EPS, memory_efficient)
    return compare(
        target, ours, lambda x, w, b: oracle.layer_norm(x, w, b, shape, EPS), x, weight, bias, **options
    )


def parameters(*shape, dtype=torch.float32):
    weight = (torch.rand(shape) + 0.5) * torch.randn(shape).sign()
    return weight.to(dtype).requires_grad_(), (torch.randn(shape) / 2).to(dtype).requires_grad_()


@either_norm
@each_dtype
@pytest.mark.parametrize("shape", [(7, 5), (2, 9, 64), (6, 777), (70, 1024), (5, 4099), (2, 70001)], ids=str)
def test_matches_float64(target, rms, dtype, shape):
    output = check(target, rms, randn(*shape, dtype=dtype, grad=True), *parameters(shape[-1], dtype=dtype))
    assert output.dtype == dtype and output.is_contiguous()
    assert target.served == ["norm", "norm_backward"]


@given(
    rms=st.booleans(),
    rows=st.lists(st.integers(1, 9), max_size=3),
    shape=st.lists(st.integers(3, 7), min_size=2, max_size=3) | st.tuples(st.integers(8, 150)),
    types=st.tuples(dtypes, dtypes, dtypes),
    strides=st.tuples(layouts, layouts, layouts),
    given_parameters=st.tuples(st.booleans(), st.booleans()),
    learned=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    mixed=st.booleans(),
    seed=seeds,
)
def test_any_shape_strides_and_dtypes(
    target, rms, rows, shape, types, strides, given_parameters, learned, mixed, seed
):
    torch.manual_seed(seed)
    x = randn(
        *rows, *shape, dtype=types[0], layout=strides[0].replace("constant", "stepped"), grad=learned[0]
    )
    weight, bias = (
        randn(*shape, dtype=types[i], layout=strides[1], grad=learned[i]) if given_parameters[i - 1] else None
        for i in (1, 2)
    )
    if strides[0] == "expanded" and not rows:
        x = randn(*shape, dtype=types[0], grad=learned[0])  # or the row would be constant
    output = check(
        target, rms, x, weight, bias, shape, mixed=mixed, grad_layout=strides[2], scale=1 + math.prod(rows)
    )
    assert output.dtype == (weight.dtype if weight is not None and (rms or mixed) else x.dtype)


@either_norm
def test_many_gathered_rows(target, rms):
    x = randn(3, 101, 24, layout="transposed", grad=True)
    check(target, rms, x, *parameters(24), grad_layout="stepped")


@pytest.mark.parametrize(
    ("layer", "exact", "follows_weight"),
    [
        (FusedLayerNorm, oracle.layer_norm, False),
        (MixedFusedLayerNorm, oracle.layer_norm, True),
        (FastLayerNorm, oracle.layer_norm, True),
        (FusedRMSNorm, oracle.rms_norm, True),
        (MixedFusedRMSNorm, oracle.rms_norm, True),
    ],
)
@pytest.mark.parametrize("types", [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)], ids=str)
def test_modules_with_a_weight_of_another_dtype(target, layer, exact, follows_weight, types):
    module = layer(48, device=target.device, dtype=types[1])
    values = dict(zip(module.state_dict(), parameters(48, dtype=types[1]), strict=False))
    ours = lambda x, *tensors: torch.func.functional_call(module, dict(zip(values, tensors, strict=True)), x)
    x = randn(3, 5, 48, dtype=types[0], grad=True)
    output = compare(target, ours, lambda *args: exact(*args, (48,), EPS), x, *values.values())
    assert output.dtype == types[follows_weight]


def test_fast_layer_norm_on_three_dimensions(target):
    shape = (2, 256, 256) if target.name == "triton" else (64, 256, 256)  # the interpreter is slow
    exact = lambda x: oracle.layer_norm(x, None, None, (256,), EPS)
    compare(target, FastLayerNorm(256, device=target.device), exact, randn(*shape, grad=True))


@either_norm
@each_dtype
def test_modules_without_parameters(target, rms, dtype):
    module = (FusedRMSNorm if rms else FusedLayerNorm)((4, 10), elementwise_affine=False)
    exact = lambda x: (
        oracle.rms_norm(x, None, (4, 10), EPS) if rms else oracle.layer_norm(x, None, None, (4, 10), EPS)
    )
    assert compare(target, module, exact, randn(6, 4, 10, dtype=dtype, grad=True)).dtype == dtype


@either_norm
def test_rows_of_one_element(target, rms):
    check(target, rms, randn(6, 1, grad=True), *parameters(1), scale=1 / math.sqrt(EPS))


@pytest.mark.parametrize("mean", [3.0, 1e2, 1e4, -1e6])
@pytest.mark.parametrize("width", [50, 5000])
def test_variance_when_the_mean_dwarfs_the_spread(target, mean, width, request):
    if target.name == "npu" and abs(mean) > 1e4:
        reason = "aclnn centres on a float32 mean, whose rounding then adds to the variance"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    x = torch.randn(6, width)
    x[1::2] += mean
    weight, bias = (p.detach() for p in parameters(width))
    output = fused_layer_norm_affine(*(t.to(target.device) for t in (x, weight, bias)), width, EPS)
    expected = oracle.layer_norm(x.double(), weight.double(), bias.double(), (width,), EPS)
    spread = lambda y: ((y.cpu().double() - bias) / weight).std(-1)
    torch.testing.assert_close(spread(output), spread(expected), rtol=1e-5, atol=0)
    # The mean itself is a float32, and may be off by its last place.
    oracle.assert_close(output, expected, scale=abs(mean) / 16)


def test_a_constant_row_gives_the_bias(target):
    x = torch.tensor([0.0, 0.1, -7.3, 1234.5])[:, None].repeat(1, 100)
    weight, bias = parameters(100)
    output = fused_layer_norm_affine(*(t.to(target.device) for t in (x, weight, bias)), 100, EPS)
    oracle.assert_close(output, bias.double().expand(4, 100))


@either_norm
def test_float16_whose_squares_overflow_it(target, rms):
    x = (torch.randn(5, 96) * 1e4).half().requires_grad_()
    check(target, rms, x, *parameters(96, dtype=torch.float16))


@either_norm
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_value_spoils_its_own_row_alone(target, rms, value):
    x = torch.randn(6, 37)
    x[1, 36] = x[4, 0] = value
    check(target, rms, x.requires_grad_(), *(p.detach() for p in parameters(37)))


@either_norm
def test_parameter_gradients_over_many_rows(target, rms):
    rows = 2000 if target.name == "triton" else 200_000
    x = torch.randn(1, 8).expand(rows, 8).contiguous()  # equal terms are the worst case for rounding
    check(target, rms, x, *parameters(8), grad_layout="expanded")


@pytest.mark.no_kernel
@either_norm
@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (3, 0)], ids=str)
def test_empty(target, rms, shape):
    assert check(target, rms, randn(*shape, grad=True), *parameters(shape[-1])).shape == shape


@pytest.mark.parametrize("layer", [FusedLayerNorm, FusedRMSNorm, FastLayerNorm])
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_backward_keeps_one_activation_and_row_statistics(target, layer, memory_efficient):
    x = torch.randn(16, 64).to(target.device).requires_grad_()
    output, saved = oracle.saved_by(
        lambda: layer(64, memory_efficient=memory_efficient, device=target.device)(x)
    )
    (activation,) = (t for t in saved if t.numel() > 64)
    assert activation.data_ptr() == (output if memory_efficient else x).data_ptr()


@either_norm
@each_dtype
@pytest.mark.parametrize("width", [45, 1500])
def test_memory_efficient(target, rms, dtype, width):
    x = randn(11, width, dtype=dtype, grad=True)
    check(
        target, rms, x, *parameters(width, dtype=dtype), memory_efficient=True, through=(torch.float32, dtype)
    )


@either_norm
@each_dtype
@pytest.mark.parametrize("small", [0.0, 1e-7])
def test_memory_efficient_with_a_vanishing_weight(target, rms, dtype, small):
    x, (weight, bias) = randn(9, 40, dtype=dtype, grad=True), parameters(40, dtype=dtype)
    weight.data[3] = small
    if target.device.type == "cpu":
        check(target, rms, x, weight, bias, memory_efficient=True)
        return
    x, weight, bias = (oracle.to_device(t, target.device) for t in (x, weight, bias))
    output = (
        fused_rms_norm_affine(x, weight, 40, EPS, True)
        if rms
        else fused_layer_norm_affine(x, weight, bias, 40, EPS, True)
    )
    gradients = torch.autograd.grad(output, (x, weight), torch.ones_like(output))
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("column", [0, 17, 36])
@pytest.mark.parametrize(("name", "value"), [("weight", -1e-9), ("weight", torch.nan), ("bias", -100.0)])
def test_memory_efficient_keeps_the_input_that_it_could_not_recover(target, column, name, value):
    layer = FusedLayerNorm(37, memory_efficient=True, device=target.device)
    getattr(layer, name).data[column] = value
    x = torch.randn(16, 37).to(target.device).requires_grad_()
    output, saved = oracle.saved_by(lambda: layer(x))
    (activation,) = (t for t in saved if t.numel() > 37)
    assert activation.data_ptr() == (x if x.is_cpu else output).data_ptr()


@either_norm
def test_same_bits_on_each_run(target, rms):
    tensors = [oracle.to_device(t, target.device) for t in (randn(130, 300, grad=True), *parameters(300))]

    def run():
        y = fused_rms_norm_affine(*tensors[:2], 300) if rms else fused_layer_norm_affine(*tensors, 300)
        return y, *torch.autograd.grad(y, tensors[: 2 if rms else 3], y.detach().flip(0))

    assert all(map(torch.equal, run(), run()))
