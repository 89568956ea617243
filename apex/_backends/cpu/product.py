"""Matrix products: ours where the library behind torch is slow on this processor, and otherwise torch's."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import library

_TILE = 64  # a narrower matrix leaves our vectors partly empty
_LEAST_WORK_PER_ROW = 1024  # multiply-adds
_ALWAYS_FEW_ROWS = 4  # which wait for memory on any processor
_FEW_TERMS = 4  # the weight gradient of so few rows only has to be written


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


@functools.cache
def _most_rows(isa: str, dtype: torch.dtype) -> float:
    """Up to how many rows our kernel is the faster one."""
    on_amd = library.kernels.is_amd_processor() and isa != "baseline"
    if dtype is torch.float32:  # MKL is at the hardware's limit on Intel, but uses no AVX-512 on AMD
        return 0 if not on_amd else 16 if isa == "avx2" else math.inf
    if not _onednn_takes(dtype):  # which leaves torch with plain loops
        return math.inf
    # oneDNN repacks the matrix on each call, but may then use a matrix unit that AMD does not have.
    return 48 if on_amd and isa == "avx512bf16" else _ALWAYS_FEW_ROWS


def kernel_wins(rows: int, right: Tensor) -> bool:
    terms, columns = right.shape
    most_rows = _most_rows(library.isa, right.dtype)
    if not (rows <= most_rows or (terms <= _FEW_TERMS and most_rows > _ALWAYS_FEW_ROWS)):
        return False
    if right.is_contiguous():
        return columns >= _TILE and terms * columns >= _LEAST_WORK_PER_ROW
    return right.stride() == (1, terms) and min(terms, columns) >= _TILE


def kernel_wins_adding(dtype: torch.dtype, columns: int) -> bool:
    """Whether our kernel adds a product of this dtype into float32 faster than torch's float32 product."""
    has_dot_product = dtype is torch.bfloat16 and library.isa == "avx512bf16"
    return columns >= _TILE and (has_dot_product or _most_rows(library.isa, torch.float32) == math.inf)


def multiply(left: Tensor, right: Tensor, shape: Sequence[int], bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, as a new tensor of this shape."""
    output = left.new_empty(shape)
    if kernel_wins(left.shape[0], right):
        library.kernels.product(left, right, None if bias is None else bias.contiguous(), output)
        return output
    library.kernels.advise_output(output, output.nbytes)
    if bias is None:
        torch.mm(left, right, out=output.view(-1, right.shape[1]))
    else:
        torch.addmm(bias, left, right, out=output.view(-1, right.shape[1]))
    return output
