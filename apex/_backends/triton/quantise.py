"""The int8 arithmetic of MLA preprocess, as functions for its kernels. MODE is the quant mode's number.

A token's quantisation has a `scale`, by which its products are multiplied, and an `offset` in its codes.
"""

import triton
import triton.language as tl

from apex._backends import mla

PER_TENSOR = tl.constexpr(mla.PER_TENSOR_ASYMM)
SYMMETRIC = tl.constexpr(mla.PER_TOKEN_SYMM)
ASYMMETRIC = tl.constexpr(mla.PER_TOKEN_ASYMM)
UNQUANTISED = tl.constexpr(mla.UNQUANT)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Correctly rounded, unlike `1 / x`: a last bit can flip a code, which moves its whole token."""
    return tl.div_rn(1.0, x.to(tl.float32))


@triton.jit
def _round_to_int8(x: tl.tensor) -> tl.tensor:
    x = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -128.0), 127.0)
    # Adding 1.5 * 2^23 rounds to the nearest even integer and leaves it in the low bits.
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Round to float16 and then to an integer, as the Ascend kernels do."""
    return _round_to_int8(x.to(tl.float16).to(tl.float32))


@triton.jit
def widen_range(y: tl.tensor, lowest: tl.tensor, highest: tl.tensor, nans: tl.tensor) -> tl.tensor:
    """Take `y` into a token's range. NaNs are counted apart, since minimum and maximum drop them."""
    nans += tl.sum((y != y).to(tl.float32), 0)
    return tl.minimum(lowest, tl.min(y, 0)), tl.maximum(highest, tl.max(y, 0)), nans


@triton.jit
def choose_quantisation(
    lowest: tl.tensor,
    highest: tl.tensor,
    nans: tl.tensor,
    quant_scale_ptr: tl.tensor,
    quant_offset_ptr: tl.tensor,
    token_ptr: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tensor:
    """The multiplier and offset that give a token's codes. Its scale and offset go to `token_ptr`."""
    scale, multiplier, offset = 1.0, 1.0, 0.0
    if MODE == PER_TENSOR:
        multiplier, offset = reciprocal(tl.load(quant_scale_ptr)), tl.load(quant_offset_ptr).to(tl.float32)
    elif MODE == SYMMETRIC:
        scale = tl.div_rn(tl.maximum(-lowest, highest), 127.0)
        multiplier = reciprocal(scale)
    elif MODE == ASYMMETRIC:
        scale = tl.div_rn(highest - lowest, 255.0)
        multiplier = reciprocal(scale)
        offset = _round_to_int8(-128 - lowest * multiplier).to(tl.float32)
    if MODE != UNQUANTISED:
        tl.store(token_ptr, tl.where(nans > 0, float("nan"), scale))
        tl.store(token_ptr + 1, offset)
    return multiplier, offset


@triton.jit
def encode(y: tl.tensor, multiplier: tl.tensor, offset: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE != UNQUANTISED:
        y = to_int8(y * multiplier + offset)
    return y


@triton.jit
def zero_products(ROWS: tl.constexpr, COLUMNS: tl.constexpr, MODE: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLUMNS), tl.float32 if MODE == UNQUANTISED else tl.int32)


@triton.jit
def accumulate(
    products: tl.tensor, weight_sums: tl.tensor, codes: tl.tensor, weight: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    """One step of a product, and of the weight's column sums where `remove_offset` needs them."""
    if MODE == ASYMMETRIC:
        weight_sums += tl.sum(weight.to(tl.int32), 0)[None, :]
    return tl.dot(codes, weight, products, out_dtype=products.dtype), weight_sums


@triton.jit
def remove_offset(
    products: tl.tensor, weight_sums: tl.tensor, token_ptr: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    """A per-tensor offset is not removed here: the bias holds it."""
    if MODE == ASYMMETRIC:
        products -= tl.load(token_ptr + 1).to(tl.int32) * weight_sums
    return products


@triton.jit
def decode(
    products: tl.tensor,
    column: tl.tensor,
    bias_ptr: tl.tensor,
    descale_ptr: tl.tensor,
    token_ptr: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """A projection's result, rounded to the input's dtype."""
    if bias_ptr is not None:
        products += tl.load(bias_ptr + column)
    result = products.to(tl.float32)
    if descale_ptr is not None:
        descale = tl.load(descale_ptr + column)
        if descale.dtype == tl.int64:  # a float32's bits in the low half
            descale = descale.to(tl.int32).to(tl.float32, bitcast=True)
        result = result * descale * tl.load(token_ptr)
    return result.to(DTYPE)
