from torch import Tensor

from apex._backends.portable import empty_rope_output

from . import library


def rope(
    t: Tensor, table: Tensor, sin: Tensor | None, cu_seqlens: Tensor | None, batch_major: bool, adjoint: bool
) -> Tensor:
    output = empty_rope_output(t, batch_major)
    library.kernels.rope(t, table, sin, () if cu_seqlens is None else cu_seqlens.tolist(), adjoint, output)
    return output


def rope_2d(
    t: Tensor,
    cos_h: Tensor,
    sin_h: Tensor,
    cos_w: Tensor,
    sin_w: Tensor,
    height: int,
    width: int,
    adjoint: bool,
) -> Tensor:
    output = empty_rope_output(t, False)
    library.kernels.rope_2d(t, cos_h, sin_h, cos_w, sin_w, width, adjoint, output)
    return output
