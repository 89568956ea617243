import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, compare, dtypes, layouts, randn, seeds

from apex.fused_dense import (
    FusedDense,
    FusedDenseGeluDense,
    fused_dense_function,
    fused_dense_gelu_dense_function,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def layer(inputs, outputs, dtype, layout="contiguous"):
    weight = oracle.with_layout((torch.randn(outputs, inputs) / math.sqrt(inputs or 1)).to(dtype), layout)
    return weight.detach().requires_grad_(), randn(outputs, dtype=dtype, layout=layout, grad=True)


def op(x, weight, bias, gelu=False):
    return torch.ops.apex.dense(x, weight, bias, gelu)[0]


# The layer leaves the shapes where it has nothing better to torch.
@pytest.mark.no_kernel
@each_dtype
@pytest.mark.parametrize("linear", [fused_dense_function, op], ids=["layer", "op"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [((), 9, 5), ((3,), 1000, 333), ((2, 5, 7), 64, 96), ((200,), 257, 130)]
)
def test_linear_matches_float64(target, dtype, linear, rows, inputs, outputs):
    x = randn(*rows, inputs, dtype=dtype, grad=True)
    output = compare(target, linear, F.linear, x, *layer(inputs, outputs, dtype))
    assert output.dtype == dtype and output.is_contiguous()
    assert linear is not op or target.served == ["dense", "dense_backward"]


@each_dtype
@pytest.mark.parametrize("rows", [(1,), (4, 35)], ids=str)
def test_mlp_matches_float64(target, dtype, rows):
    args = randn(*rows, 96, dtype=dtype, grad=True), *layer(96, 333, dtype), *layer(333, 40, dtype)
    compare(target, fused_dense_gelu_dense_function, oracle.mlp, *args, through=(dtype, dtype))
    assert {"dense", "dense_backward"} <= set(target.served)


@given(
    rows=st.lists(st.integers(1, 9), max_size=3),
    features=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    dtype=dtypes,
    strides=st.tuples(layouts, layouts, layouts),
    learned=st.tuples(st.booleans(), st.booleans(), st.none() | st.booleans()),
    gelu=st.booleans(),
    seed=seeds,
)
def test_any_shape_and_strides(target, rows, features, dtype, strides, learned, gelu, seed):
    torch.manual_seed(seed)
    x = randn(*rows, features[0], dtype=dtype, layout=strides[0], grad=learned[0])
    weight, bias = layer(*features, dtype, strides[1])
    args = (
        x,
        weight.requires_grad_(learned[1]),
        None if learned[2] is None else bias.requires_grad_(learned[2]),
    )
    exact = lambda *args: F.gelu(F.linear(*args), approximate="tanh") if gelu else F.linear(*args)
    through = (dtype if gelu else torch.float32,) * 2
    scale = math.sqrt(math.prod(rows)) * 2
    compare(
        target,
        lambda *args: op(*args, gelu),
        exact,
        *args,
        grad_layout=strides[2],
        through=through,
        scale=scale,
    )


def test_gelu_is_the_tanh_form_over_its_whole_range(target):
    x = torch.cat((torch.linspace(-12, 12, 999), torch.tensor([0.0, 1e-20, -1e4, 1e4])))[
        :, None
    ].requires_grad_()
    x_there = oracle.to_device(x, target.device)
    output = op(x_there, torch.ones(1, 1, device=target.device), None, gelu=True)
    expected = F.gelu(x.double(), approximate="tanh")
    results = output, *torch.autograd.grad(output.sum(), x_there)
    for result, exact in zip(results, (expected, *torch.autograd.grad(expected.sum(), x)), strict=True):
        torch.testing.assert_close(result.cpu().double(), exact.double(), rtol=1e-6, atol=2e-6)


def test_mlp_straight_after_construction(target):
    module = FusedDenseGeluDense(128, 666, 128, device=target.device)
    weights = [parameter.detach().cpu().double() for parameter in module.parameters()]
    shape = (2, 50, 128) if target.name == "triton" else (10, 500, 128)  # the interpreter is slow
    compare(target, module, lambda x: oracle.mlp(x, *weights), randn(*shape, grad=True))


@pytest.mark.no_kernel
def test_module_loads_the_state_of_torchs_linear(target):
    theirs, ours = torch.nn.Linear(20, 30), FusedDense(20, 30, device=target.device)
    ours.load_state_dict(theirs.state_dict())
    compare(target, ours, theirs.double(), randn(2, 3, 20, grad=True))


@each_dtype
def test_bias_gradient_over_many_rows(target, dtype):
    x = randn(3000, 4, dtype=dtype)
    weight, bias = layer(4, 19, dtype)
    compare(target, op, F.linear, x, weight.detach(), bias, grad_layout="expanded")


def test_a_nan_spoils_its_own_row_alone(target):
    x = torch.randn(5, 8)
    x[2, 3] = math.nan
    output = compare(
        target,
        fused_dense_gelu_dense_function,
        oracle.mlp,
        x,
        *(t.detach() for t in (*layer(8, 21, x.dtype), *layer(21, 4, x.dtype))),
    )
    assert output.isnan().sum() == 4


@pytest.mark.no_kernel
@pytest.mark.parametrize(("rows", "inputs", "hidden"), [(0, 4, 6), (3, 0, 6), (3, 4, 0)])
def test_empty(target, rows, inputs, hidden):
    args = (
        randn(rows, inputs, grad=True),
        *layer(inputs, hidden, torch.float32),
        *layer(hidden, 5, torch.float32),
    )
    compare(target, fused_dense_gelu_dense_function, oracle.mlp, *args)


def test_the_dispatched_op_makes_no_gradient_for_its_side_output():
    x, weight = torch.randn(5, 8, requires_grad=True), torch.randn(3, 8)
    output, _ = torch.ops.apex.dense(x, weight, None, True)
    with torch.profiler.profile() as profiled:
        output.backward(torch.ones_like(output))
    assert "aten::zeros" not in {event.name for event in profiled.events()}
