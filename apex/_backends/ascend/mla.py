"""MLA preprocess: ATB's fused operation where it computes what was asked, and otherwise the formula."""

import warnings
from typing import Any

import torch
from torch import Tensor

from apex._backends import mla
from apex._backends.portable import mla as formula

from .loader import extension

Queries = tuple[Tensor, Tensor | None]

# What ATB's kernels are written for.
_HIDDEN, _EPSILON, _MOST_HEADS, _NZ_BLOCK_SIZE = 7168, 1e-6, 128, 128
_QUANT_MODES = (mla.PER_TENSOR_ASYMM, mla.PER_TOKEN_SYMM)


def _atb_computes(call: mla.Arguments) -> bool:
    fits = call.input.shape[1] == _HIDDEN and call.wuk.shape[0] <= _MOST_HEADS
    if not (fits and call.epsilon == _EPSILON and call.quant_mode in _QUANT_MODES):
        return False
    if not extension._chip_runs_atb_mla():
        return False
    if not extension._has_atb_mla():
        warnings.warn(
            "apex runs MLA preprocess unfused on npu tensors: there is no libatb.so with AtbMLAPreprocess. "
            "Install CANN's NNAL package and run: source /usr/local/Ascend/nnal/atb/set_env.sh",
            stacklevel=1,
        )
        return False
    return True


def _caches(call: mla.Arguments) -> list[Tensor]:
    return [cache for cache in (call.kv_cache, call.kv_cache_rope) if cache is not None]


def _atb_writes(call: mla.Arguments) -> bool:
    size = mla.block_size(call.kv_cache, call.cache_mode)
    if call.cache_mode >= mla.INT8_NZCACHE:
        fits = size == _NZ_BLOCK_SIZE and call.kv_cache.numel() <= 2**32  # it computes NZ offsets in 32 bits
    else:
        fits = size <= 128 or size == 256
    return fits and all(map(extension._is_in_order, _caches(call)))


def _run_atb(call: mla.Arguments) -> Queries:
    queries = mla.empty_queries(call)
    extension._atb_mla_preprocess(
        *(call.input, call.down, call.up, call.gamma2, call.cos, call.sin, call.wuk),
        *(call.kv_cache, call.kv_cache_rope, call.slotmapping, call.ctkv_scale, call.q_nope_scale),
        *(call.cache_mode, call.quant_mode, *queries),
    )
    return queries


def _run_atb_staged(call: mla.Arguments) -> Queries:
    """ATB fills caches that hold just these tokens, and their rows move on from there."""
    tokens = len(call.input)
    layouts = mla.cache_layouts(
        -(-tokens // _NZ_BLOCK_SIZE), _NZ_BLOCK_SIZE, call.cache_mode, call.input.dtype
    )
    staged = [call.input.new_empty(shape, dtype=dtype) for shape, dtype in layouts]
    slots = torch.arange(tokens, dtype=torch.int32, device=call.input.device)
    rope = staged[1] if call.cache_mode != mla.KVCACHE else None
    queries = _run_atb(call._replace(kv_cache=staged[0], kv_cache_rope=rope, slotmapping=slots))
    rows = [mla.by_slot(cache, call.cache_mode).flatten(0, 1).flatten(1)[:tokens] for cache in staged]
    formula.write_caches(call, list(zip(_caches(call), rows, strict=True)))
    return queries


def mla_preprocess(*args: Any) -> Queries:
    call = mla.Arguments(*args)
    fused = _atb_computes(call)
    if fused and _atb_writes(call):
        return _run_atb(call)
    values: list[Any] = [extension._in_plain_format(a) if isinstance(a, Tensor) else a for a in args]
    plain = mla.Arguments(*values)
    queries = _run_atb_staged(plain) if fused else formula.mla_preprocess(*plain)
    for cache, written in zip(_caches(call), _caches(plain), strict=True):
        if written.data_ptr() != cache.data_ptr():
            cache.copy_(written)
    return queries
