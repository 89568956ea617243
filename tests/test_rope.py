import math
from itertools import accumulate

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, compare, dtypes, layouts, randn, seeds

from apex.transformer.functional import fused_apply_rotary_pos_emb as rope
from apex.transformer.functional import fused_apply_rotary_pos_emb_2d as rope_2d
from apex.transformer.functional import fused_apply_rotary_pos_emb_cached as rope_cached
from apex.transformer.functional import fused_apply_rotary_pos_emb_thd as rope_thd

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_variant = pytest.mark.parametrize("variant", ["angles", "cached", "thd", "2d"])


def angles(positions, width):
    half = torch.outer(torch.arange(positions), 10000 ** -(torch.arange(0, width, 2) / width))
    return torch.cat((half, half), -1)[:, None, None]


def through(target, dtype, tables_have_it=False):
    """aclnn takes cosines and sines in the input's dtype alone, so an NPU rounds them to it, as Apex does."""
    return (dtype if target.name == "npu" and not tables_have_it else torch.float32,) * 2


def call(variant, channels, dtype=torch.float32, grad=False):
    """A variant, its oracle, the shape of its input and its other arguments."""
    table = lambda *shape: randn(*shape, dtype=dtype, grad=grad)
    if variant == "angles":
        return rope, oracle.rope, (6, 2, 3, channels), [table(7, 1, 1, channels)]
    if variant == "cached":
        return (
            rope_cached,
            oracle.rope_cached,
            (6, 2, 3, channels),
            [table(7, 1, 1, channels), table(7, 1, 1, channels)],
        )
    if variant == "thd":
        starts = torch.tensor([0, 5, 5, 6, 9], dtype=torch.int32)
        return rope_thd, oracle.rope_thd, (11, 3, channels), [starts, table(5, 1, 1, channels)]
    tables = [table(1, positions, 1, channels // 2) for positions in (4, 4, 3, 3)]
    return rope_2d, oracle.rope_2d, (2, 6, 3, channels), [2, 3, *tables]


@each_variant
@each_dtype
@pytest.mark.parametrize("channels", [4, 64, 100, 128])
def test_matches_float64(target, variant, dtype, channels):
    ours, exact, shape, args = call(variant, channels)
    t = randn(*shape, dtype=dtype, grad=True)
    output = compare(target, ours, exact, t, *args, through=through(target, dtype))
    assert output.dtype == dtype and output.is_contiguous()
    assert target.served == ["rope_2d" if variant == "2d" else "rope"] * 2


@each_variant
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_tables_of_16_bits(target, variant, dtype):
    ours, exact, shape, args = call(variant, 64, dtype)
    t = randn(*shape, dtype=dtype, grad=True)
    compare(target, ours, exact, t, *args, through=through(target, dtype, variant in ("cached", "2d")))


@each_dtype
@pytest.mark.parametrize(
    ("shape", "width"), [((129, 2, 3, 128), 128), ((1, 33, 17, 80), 20), ((300, 1, 1, 192), 192)]
)
def test_model_shapes(target, dtype, shape, width):
    t = randn(*shape, dtype=dtype, grad=True)
    compare(target, rope, oracle.rope, t, angles(shape[0], width), through=through(target, dtype))


@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 4), st.integers(1, 5)),
    half=st.integers(1, 40),
    spare=st.tuples(st.integers(0, 3), st.integers(0, 9)),
    types=st.tuples(dtypes, dtypes),
    strides=st.tuples(layouts, layouts, layouts),
    cached=st.booleans(),
    batch_major=st.booleans(),
    seed=seeds,
)
def test_any_shape_strides_and_dtypes(target, shape, half, spare, types, strides, cached, batch_major, seed):
    torch.manual_seed(seed)
    t = randn(*shape, 2 * half + spare[1], dtype=types[0], layout=strides[0], grad=True)
    tables = [
        randn(shape[0] + spare[0], 1, 1, 2 * half, dtype=types[1], layout=strides[1])
        for _ in range(1 + cached)
    ]
    ours, exact = (rope_cached, oracle.rope_cached) if cached else (rope, oracle.rope)
    options = {
        "grad_layout": strides[2],
        "through": through(target, t.dtype, cached and types[0] == types[1]),
    }
    output = compare(target, lambda *args: ours(*args, batch_major), exact, t, *tables, scale=1, **options)
    assert (output.transpose(0, 1) if batch_major else output).is_contiguous()


@given(
    lengths=st.lists(st.integers(0, 12), max_size=5),
    outside=st.tuples(st.integers(0, 2), st.integers(0, 3)),
    half=st.integers(1, 40),
    dtype=dtypes,
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    strides=st.tuples(layouts, layouts),
    seed=seeds,
)
def test_any_packing(target, lengths, outside, half, dtype, index_dtype, strides, seed):
    torch.manual_seed(seed)
    starts = oracle.with_layout(
        torch.tensor([*accumulate([outside[0], *lengths])], dtype=index_dtype), "stepped"
    )
    t = randn(max(sum(lengths) + sum(outside), 1), 2, 2 * half + 3, dtype=dtype, layout=strides[0], grad=True)
    options = {"grad_layout": strides[1], "through": through(target, dtype)}
    compare(target, rope_thd, oracle.rope_thd, t, starts, angles(12, 2 * half), scale=1, **options)


@each_variant
def test_transposed_input_and_the_gradient_of_a_sum(target, variant):
    ours, _, shape, args = call(variant, 64)
    args = [arg.to(target.device) if torch.is_tensor(arg) else arg for arg in args]
    values = torch.randn(shape).to(target.device)
    results = []
    for t in (values, values.transpose(0, 1).contiguous().transpose(0, 1), values.mT.contiguous().mT):
        output = ours(t.requires_grad_(), *args)
        results.append((output, *torch.autograd.grad(output.sum(), t)))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=1e-6, atol=1e-6)


@each_variant
def test_a_table_that_requires_a_gradient_gets_it(target, variant):
    ours, exact, shape, args = call(variant, 16, grad=True)
    compare(target, ours, exact, randn(*shape, grad=True), *args)


@pytest.mark.parametrize("largest", [1e3, 1e6, 1e8, 1e30])
def test_angles_of_distant_positions(target, largest):
    compare(target, rope, oracle.rope, randn(8, 1, 2, 64), (torch.rand(8, 1, 1, 64) * 2 - 1) * largest)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_value_reaches_its_partner_alone(target, value):
    t, freqs = torch.randn(3, 1, 2, 70), torch.randn(3, 1, 1, 64)
    t[0, 0, 0, 5] = t[1, 0, 1, 69] = freqs[2, 0, 0, 7] = value
    assert (~compare(target, rope, oracle.rope, t, freqs).isfinite()).sum() == 5


@pytest.mark.no_kernel
@pytest.mark.parametrize(
    ("shape", "width"), [((0, 2, 2, 8), 8), ((3, 0, 2, 8), 8), ((3, 2, 2, 0), 0), ((3, 2, 2, 8), 0)]
)
def test_empty(target, shape, width):
    compare(target, rope, oracle.rope, randn(*shape, grad=True), torch.randn(3, 1, 1, width))


@each_variant
def test_backward_keeps_no_activation(target, variant):
    ours, _, shape, args = call(variant, 64)
    args = [arg.to(target.device) if torch.is_tensor(arg) else arg for arg in args]
    _, saved = oracle.saved_by(lambda: ours(torch.randn(shape).to(target.device).requires_grad_(), *args))
    assert {t.data_ptr() for t in saved} == {arg.data_ptr() for arg in args if torch.is_tensor(arg)}


@pytest.mark.no_kernel
@pytest.mark.parametrize("starts", [[0, 4, 2**31 - 1], [-(2**31), 3, 6], [5, 2, 6], [0, 6]], ids=str)
def test_bad_offsets_raise_on_the_cpu_and_stay_in_bounds_elsewhere(target, starts):
    args = torch.ones(6, 2, 8), torch.tensor(starts, dtype=torch.int32), torch.zeros(4, 1, 1, 8)
    if target.device.type == "cpu":
        with pytest.raises(RuntimeError, match="cu_seqlens"):
            rope_thd(*args)
    else:
        assert torch.equal(rope_thd(*(arg.to(target.device) for arg in args)).cpu(), args[0])
