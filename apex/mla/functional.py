from collections.abc import Iterable
from typing import Any

from torch import Tensor

from apex._backends import mla
from apex._ops import mla as ops
from apex._ops.mla_checks import mode_number

Mode = int | str | None
Outputs = tuple[Tensor, Tensor, Tensor | None, Tensor | None]

_ALWAYS_NEEDED = frozenset(name for name, kind in mla.Arguments.__annotations__.items() if kind is Tensor)


def given_tensors(arguments: Iterable[tuple[str, Any]]) -> list[Tensor | None]:
    """The values of named tensor arguments, with ATB's placeholder, a tensor of shape [0], as None."""
    tensors = []
    for name, value in arguments:
        optional = name not in _ALWAYS_NEEDED
        if not isinstance(value, Tensor):
            if value is not None or not optional:
                raise TypeError(f"{name} is {type(value).__name__}, but must be a tensor")
        elif optional and value.dim() == 1 and value.numel() == 0:
            value = None
        tensors.append(value)
    return tensors


def mla_preprocess(
    input: Tensor,
    gamma0: Tensor,
    beta0: Tensor,
    wdqkv: Tensor,
    descale0: Tensor | None,
    gamma1: Tensor,
    beta1: Tensor,
    wuq: Tensor,
    descale1: Tensor | None,
    gamma2: Tensor,
    cos: Tensor,
    sin: Tensor,
    wuk: Tensor,
    kv_cache: Tensor,
    kv_cache_rope: Tensor | None,
    slotmapping: Tensor,
    *,
    quant_scale0: Tensor | None = None,
    quant_offset0: Tensor | None = None,
    bias0: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    quant_offset1: Tensor | None = None,
    bias1: Tensor | None = None,
    ctkv_scale: Tensor | None = None,
    q_nope_scale: Tensor | None = None,
    cache_mode: Mode = 0,
    quant_mode: Mode = 0,
    epsilon: float = 1e-6,
) -> Outputs:
    """Turn hidden states into MLA queries, and write their keys into a paged cache in place.

    The arguments are those of `torch_npu.atb.npu_mla_preprocess`; docs/mla.md gives each one's shape.

    Args:
        input: [tokens, hidden size], float16 or bfloat16, before the layer's input norm.
        slotmapping: [tokens], int32: block * block size + row, or -1 to write nothing.
        cache_mode: 0 "kvcache", 1 "krope_ctkv", 2 "int8_nzcache" or 3 "nzcache".
        quant_mode: 0 "per_tensor_quant_asymm", 1 "per_token_quant_symm", 2 "per_token_quant_asymm" or
            3 "unquant".
        epsilon: of all three RMSNorms.

    Returns:
        `(q_out0, kv_cache, q_out1, kv_cache_rope)`. In cache mode 0, `q_out0` is [tokens, heads, 576] and
        the last two are None; otherwise `q_out0` is [tokens, heads, 512] and `q_out1` [tokens, heads, 64].
    """
    projections = gamma0, beta0, wdqkv, descale0, gamma1, beta1, wuq, descale1
    scales = quant_scale0, quant_offset0, bias0, quant_scale1, quant_offset1, bias1, ctkv_scale, q_nope_scale
    values = input, *projections, gamma2, cos, sin, wuk, kv_cache, kv_cache_rope, slotmapping, *scales
    q_out0, q_out1 = ops.mla_preprocess(
        *given_tensors(zip(mla.Arguments._fields[: len(values)], values, strict=True)),
        mode_number("cache_mode", cache_mode, mla.CACHE_MODES),
        mode_number("quant_mode", quant_mode, mla.QUANT_MODES),
        epsilon,
    )
    return q_out0, kv_cache, q_out1, None if q_out1 is None else kv_cache_rope
