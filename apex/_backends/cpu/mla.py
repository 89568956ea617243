from collections.abc import Iterable
from typing import Any

from torch import Tensor

from apex._backends import mla

from . import library


def _contiguous(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _kernels() -> Any:
    if library.isa == "avx512" and not library.kernels.has_vnni():
        return library._load("avx2")
    return library.kernels


def mla_preprocess(*args: Any) -> tuple[Tensor, Tensor | None]:
    call = mla.Arguments(*args)
    queries = mla.empty_queries(call)
    others = call.gamma2, call.cos, call.sin, call.wuk, call.slotmapping, call.ctkv_scale, call.q_nope_scale
    _kernels().mla_preprocess(
        call.input.contiguous(),
        _contiguous(call.down),
        _contiguous(call.up),
        *_contiguous(others),
        mla.by_slot(call.kv_cache, call.cache_mode),
        None if call.kv_cache_rope is None else mla.by_slot(call.kv_cache_rope, call.cache_mode),
        call.quant_mode,
        call.epsilon,
        *queries,
    )
    return queries
