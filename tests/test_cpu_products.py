"""The CPU's own matrix product, at shapes that a given processor may leave to torch."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from oracle import DTYPES

from apex import _backends


@pytest.fixture
def product(target, monkeypatch):
    if target.name in ("portable", "triton", "cuda", "npu"):
        pytest.skip("the kernel is the CPU back end's")
    module = _backends.load("cpu.product")
    monkeypatch.setattr(module, "_most_rows", lambda *_: math.inf)
    return module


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
        bias = small_integers(columns, 2, dtype, False)[:, 0] if biased else None
        assert product.kernel_wins(rows, right)
        expected = left.double() @ right.double() + (bias if biased else 0)
        assert torch.equal(product.multiply(left, right, (rows, columns), bias), expected.to(dtype))

    check()


@pytest.mark.no_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("linear", [True, False], ids=["weight", "transposed"])
def test_an_infinity_stays_in_its_row_or_column(product, dtype, linear):
    """A tile that ran past the end of a row would multiply its neighbour's infinity by zero."""
    left, right = torch.ones(3, 35, dtype=dtype), small_integers(35, 70, dtype, linear).fill_(1)
    left[1, 0] = left[1, -1] = right[0, 5] = right[-1, 69] = math.inf
    assert torch.equal(product.multiply(left, right, (3, 70)), (left.double() @ right.double()).to(dtype))
