"""The two encodings that ATB asks of prepared weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._backends import mla
from apex._ops.checks import check_dtype, check_float, shape_error
from apex._ops.mla_checks import DTYPES, mode_number
from apex.mla.functional import Mode


def pack_nz(matrix: Tensor) -> Tensor:
    """Lay [rows, columns] or [heads, rows, columns] out as NZ: [1 or heads, strips, rows, strip width].

    A strip is 32 int8 or 16 float columns wide. Zeros fill the last one.
    """
    check_dtype("matrix", matrix, torch.int8, *DTYPES)
    if matrix.dim() not in (2, 3):
        raise shape_error("matrix", matrix, "be [rows, columns] or [heads, rows, columns]")
    width = mla.strip_width(matrix.dtype)
    padded = F.pad(matrix if matrix.dim() == 3 else matrix[None], (0, -matrix.shape[-1] % width))
    return padded.unflatten(2, (-1, width)).transpose(1, 2).contiguous()


def unpack_nz(packed: Tensor) -> Tensor:
    """The [1 or heads, rows, columns] that `pack_nz` made this from, with any zeros that it added."""
    check_dtype("packed", packed, torch.int8, *DTYPES)
    if packed.dim() != 4 or packed.shape[3] != mla.strip_width(packed.dtype):
        raise shape_error("packed", packed, f"be [1 or heads, strips, rows, {mla.strip_width(packed.dtype)}]")
    return mla.from_nz(packed)


def encode_descale(scales: Tensor, dtype: torch.dtype, quant_mode: Mode = 0) -> Tensor:
    """Per-row scales as `descale0` or `descale1`, for inputs of `dtype`.

    That is float32, except for float16 in quant mode 0: then an int64 that holds the float32's bits.
    """
    check_float("scales", scales.dtype)
    if mla.descale_dtype(dtype, mode_number("quant_mode", quant_mode, mla.QUANT_MODES)) is torch.int64:
        return scales.float().view(torch.int32).long()
    return scales.float()
