"""The CPU's own matrix product, at shapes that a given processor may leave to torch."""

import math

import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from oracle import DTYPES

from apex import _backends


@pytest.fixture
def product(target):
    if target.name in ("portable", "triton", "cuda", "npu"):
        pytest.skip("the kernel is the CPU back end's")

    def multiply(left, right, bias=None):
        output = left.new_full((len(left), right.shape[1]), math.nan)
        _backends.load("cpu.library").kernels.product(left, right, bias, output)
        return output

    return multiply


def small_integers(rows, columns, dtype, transposed):
    values = torch.randint(-3, 4, (columns, rows) if transposed else (rows, columns)).to(dtype)
    return values.t() if transposed else values


@pytest.mark.no_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("linear", [True, False], ids=["weight", "transposed"])
def test_sums_of_small_integers_are_exact(product, dtype, linear):
    @given(st.integers(1, 30), st.integers(1, 70), st.integers(64, 200), st.booleans(), st.booleans())
    @example(1, 1, 64, False, False)
    @example(5, 2100, 130, False, True)  # several blocks of terms
    @example(7, 40, 9000, False, True)  # several bands of columns
    @example(60, 3, 4200, True, False)
    @example(140, 301, 300, True, True)  # several batches of rows
    def check(rows, terms, columns, transposed, biased):
        left, right = (
            small_integers(rows, terms, dtype, transposed),
            small_integers(terms, columns, dtype, linear),
        )
        bias = small_integers(1, columns, dtype, False)[0] if biased else None
        expected = left.double() @ right.double() + (bias if biased else 0)
        assert torch.equal(product(left, right, bias), expected.to(dtype))

    check()


@pytest.mark.no_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "terms", "columns"), [(1, 1, 64), (37, 75, 130), (150, 2100, 70)])
def test_adding_into_float32_is_exact(product, dtype, rows, terms, columns):
    left, right = small_integers(rows, terms, dtype, True), small_integers(terms, columns, dtype, False)
    total = torch.randint(-99999, 99999, (rows, columns)).float()
    expected = total + left.float() @ right.float()
    _backends.load("cpu.library").kernels.add_product(left, right, total)
    assert torch.equal(total, expected)


@pytest.mark.no_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("linear", [True, False], ids=["weight", "transposed"])
def test_an_infinity_stays_in_its_row_or_column(product, dtype, linear):
    """A tile that ran past the end of a row would multiply its neighbour's infinity by zero."""
    left, right = torch.ones(3, 35, dtype=dtype), small_integers(35, 70, dtype, linear).fill_(1)
    left[1, 0] = left[1, -1] = right[0, 5] = right[-1, 69] = math.inf
    assert torch.equal(product(left, right), (left.double() @ right.double()).to(dtype))


@pytest.mark.no_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
def test_a_layer_of_any_strides_where_the_kernel_is_preferred(target, product, monkeypatch, dtype, layout):
    monkeypatch.setattr(_backends.load("cpu.product"), "_most_rows", lambda *_: math.inf)
    shapes = (2, 9, 70), (80, 70), (80,)
    x, weight, bias = (oracle.randn(*shape, dtype=dtype, layout=layout, grad=True) for shape in shapes)
    oracle.compare(
        target, lambda *args: torch.ops.apex.dense(*args, False)[0], F.linear, x, weight, bias, scale=8
    )
