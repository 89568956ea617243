import math

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, compare, dtypes, layouts, randn, seeds, with_layout

from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import FusedScaleMaskSoftmax, GenericFusedScaleMaskSoftmax
from apex.transformer.functional.fused_softmax import (
    scaled_masked_softmax,
    scaled_upper_triang_masked_softmax,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
either_order = pytest.mark.parametrize("causal", [False, True], ids=["padding", "causal"])


def fill(scores, mask):
    return scores.masked_fill(mask, -10000.0)


def module(causal, scale, fused=True, mask_func=fill):
    kind = AttnMaskType.causal if causal else AttnMaskType.padding
    return FusedScaleMaskSoftmax(False, True, kind, fused, mask_func, True, scale)


def check(target, x, mask, scale=0.7, causal=False, **options):
    exact = lambda x, mask: oracle.softmax(x, mask, scale, causal)
    # The gradient is a difference of terms that can be far larger than it.
    options |= {"through": (torch.float32, x.dtype), "scale": abs(scale) / max(x.shape[-1], 1)}
    return compare(target, module(causal, scale), exact, x, mask, **options)


def hide(*shape):
    return torch.rand(shape) < 0.3


@each_dtype
@either_order
@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize(
    "shape", [(2, 3, 5, 5), (2, 4, 64, 64), (2, 1, 9, 777), (1, 2, 3, 4096), (1, 1, 4, 8192)], ids=str
)
def test_matches_float64(target, dtype, causal, masked, shape):
    mask = hide(shape[0], 1, *shape[2:]) if masked else None
    output = check(target, randn(*shape, dtype=dtype, grad=True), mask, causal=causal)
    assert output.dtype == dtype and output.is_contiguous()
    assert target.served == ["softmax", "softmax_backward"]


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 40), st.integers(1, 70)),
    broadcast=st.none() | st.lists(st.booleans(), min_size=1, max_size=4),
    mask_dtype=st.sampled_from([torch.bool, torch.uint8]),
    dtype=dtypes,
    strides=st.tuples(layouts, layouts, layouts),
    scale=st.sampled_from([1.0, 0.125, 3.0, -0.5, 0.0]),
    causal=st.booleans(),
    seed=seeds,
)
def test_any_shape_strides_and_mask(
    target, shape, broadcast, mask_dtype, dtype, strides, scale, causal, seed
):
    torch.manual_seed(seed)
    mask = None
    if broadcast is not None:
        sizes = [
            1 if shared else size for shared, size in zip(broadcast, shape[-len(broadcast) :], strict=True)
        ]
        mask = with_layout((hide(*sizes) * torch.randint(1, 256, sizes)).to(mask_dtype), strides[1])
    x = randn(*shape, dtype=dtype, layout=strides[0], grad=True)
    exact = lambda x, mask: oracle.softmax(x, mask, scale, causal)
    options = {"grad_layout": strides[2], "through": (torch.float32, dtype), "scale": abs(scale)}
    compare(target, module(causal, scale), exact, x, mask, **options)


@each_dtype
def test_transposed_scores_and_mask(target, dtype):
    check(target, randn(2, 2, 80, 48, dtype=dtype, layout="transposed", grad=True), hide(2, 1, 48, 80).mT)


@each_dtype
@pytest.mark.parametrize("keys", [32, 45, 5000])
def test_hidden_keys_are_exactly_zero_with_a_zero_gradient(target, dtype, keys):
    mask = hide(1, 1, 4, keys)
    mask[0, 0, 2] = True
    # Far below the -10000 that Apex gives hidden keys; and what is hidden does not matter.
    x = (
        (torch.randn(1, 2, 4, keys) - 30000)
        .masked_fill(mask, math.nan)
        .to(target.device, dtype)
        .requires_grad_()
    )
    output = module(False, 1.0)(x, mask.to(target.device))
    output.backward(torch.randn(x.shape).masked_fill(mask, math.nan).to(x))
    for result in (output.cpu(), x.grad.cpu()):
        assert not result[mask.expand(x.shape)].any() and result.isfinite().all()
    oracle.assert_close(output, oracle.softmax(x.cpu().double(), mask, 1.0, False))


@pytest.mark.parametrize(("queries", "keys"), [(1, 33), (5, 40), (40, 5)])
def test_the_last_query_sees_every_key(target, queries, keys):
    output = check(target, randn(1, 2, queries, keys, grad=True), None, causal=True)
    assert (output[0, 0] > 0).sum(-1).tolist() == [max(keys - later, 0) for later in reversed(range(queries))]


def test_float16_scores_whose_scaled_values_overflow_it(target):
    check(target, (torch.randn(1, 2, 8, 64) * 1e4).half(), hide(1, 1, 8, 64), scale=16.0)


@either_order
@pytest.mark.parametrize("masked", [False, True], ids=["unmasked", "masked"])
def test_scores_that_are_not_finite(target, causal, masked):
    x = torch.randn(1, 1, 6, 37)
    x[..., 0, 1], x[..., 1, 2], x[..., 2, 3], x[..., 3, :] = math.nan, math.inf, -math.inf, -math.inf
    mask = (torch.arange(37) % 5 == 4).expand(1, 1, 6, 37) if masked else None
    output = check(target, x.requires_grad_(), mask, causal=causal)
    assert output[0, 0].isnan().any(-1).tolist() == [True, True, False, True, False, False]


def test_small_probabilities_keep_their_precision(target):
    x = torch.linspace(-70, 0, 128).expand(1, 1, 2, 128)
    output = scaled_masked_softmax(x.to(target.device), None, 1.0)
    torch.testing.assert_close(output.cpu().double(), x.double().softmax(-1), rtol=1e-5, atol=0)


def test_functions_take_three_dimensions_and_float32(target):
    ours = lambda x: scaled_upper_triang_masked_softmax(x, None, 2.0)
    compare(target, ours, lambda x: oracle.softmax(x, None, 2.0, True), randn(3, 20, 20, grad=True))


def test_generic_module(target):
    ours = GenericFusedScaleMaskSoftmax(True, False, True, fill, True, None)
    x, exact = randn(2, 2, 3, 11, dtype=torch.float16), lambda x, mask: oracle.softmax(x, mask, 1.0, False)
    compare(target, ours, exact, x, hide(2, 1, 3, 11))


@pytest.mark.no_kernel
@either_order
@pytest.mark.parametrize("shape", [(0, 2, 4, 4), (2, 2, 0, 4), (2, 2, 4, 0)], ids=str)
def test_empty(target, causal, shape):
    assert check(target, randn(*shape, grad=True), hide(*shape), causal=causal).shape == shape


def test_backward_keeps_the_output_alone(target):
    x = torch.randn(1, 2, 8, 32).to(target.device).requires_grad_()
    output, saved = oracle.saved_by(lambda: module(False, 1.0)(x, hide(1, 1, 8, 32).to(target.device)))
    assert [t.data_ptr() for t in saved] == [output.data_ptr()]


def test_unfused_causal_module_does_not_see_the_future():
    x = randn(1, 2, 6, 6, dtype=torch.bfloat16)
    oracle.assert_close(module(True, 0.5, fused=False)(x, None), oracle.softmax(x.double(), None, 0.5, True))


@pytest.mark.parametrize(("fused", "mask"), [(False, torch.eye(6, dtype=torch.bool)), (True, torch.eye(6))])
def test_mask_func_alone_decides_when_not_fused(fused, mask):
    x = randn(1, 2, 6, 6, dtype=torch.bfloat16)
    output = module(True, 0.5, fused, mask_func=torch.add)(x, mask)
    oracle.assert_close(output, (x.double() * 0.5 + mask).softmax(-1))
