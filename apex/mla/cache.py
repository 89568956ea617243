"""Making paged caches, and reading them back."""

import torch
from torch import Tensor

from apex._backends import mla
from apex._ops.checks import check_dtype, check_shape
from apex._ops.mla_checks import check_caches, check_input_dtype, check_slots, mode_number
from apex.mla.functional import Mode


def allocate_cache(
    blocks: int,
    block_size: int = 128,
    *,
    cache_mode: Mode = 0,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Zeroed `(kv_cache, kv_cache_rope)` with `blocks * block_size` slots, for inputs of `dtype`."""
    cache_mode = mode_number("cache_mode", cache_mode, mla.CACHE_MODES)
    check_input_dtype(dtype)
    if blocks < 1 or block_size < 1:
        raise ValueError(f"blocks is {blocks} and block_size is {block_size}, but both must be positive")
    layouts = mla.cache_layouts(blocks, block_size, cache_mode, dtype)
    kv_cache, *rope = (torch.zeros(shape, dtype=kind, device=device) for shape, kind in layouts)
    return kv_cache, rope[0] if rope else None


def _cache_mode_of(kv_cache: Tensor) -> int:
    if kv_cache.dtype is torch.int8:
        return mla.INT8_NZCACHE
    if kv_cache.shape[-1:] == (mla.strip_width(kv_cache.dtype),):
        return mla.NZCACHE
    return mla.KROPE_CTKV if kv_cache.shape[-1:] == (mla.LATENT,) else mla.KVCACHE


def read_cache(
    kv_cache: Tensor, kv_cache_rope: Tensor | None, slots: Tensor, *, ctkv_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The latent [..., 512] and the rotated key [..., 64] at `slots`, from caches of any mode.

    Slot -1 reads as zeros. An int8 cache's latent comes as stored, or given `ctkv_scale`, dequantised.
    """
    cache_mode = _cache_mode_of(kv_cache)
    dtype = (kv_cache if kv_cache_rope is None else kv_cache_rope).dtype
    check_caches(kv_cache, kv_cache_rope, cache_mode, dtype)
    check_dtype("slots", slots, torch.int32, torch.int64)
    if slots.is_cpu and not torch.compiler.is_compiling():
        check_slots("slots", slots.flatten().tolist(), kv_cache, cache_mode)
    size = mla.block_size(kv_cache, cache_mode)
    slots = slots.to(kv_cache.device, torch.int64)
    stored = (slots >= 0) & (slots < kv_cache.shape[0] * size)
    slots = slots * stored

    def read(cache: Tensor) -> Tensor:
        rows = mla.by_slot(cache, cache_mode)[slots // size, slots % size].flatten(-2)
        return rows.masked_fill(~stored[..., None], 0)

    rows = read(kv_cache)
    latent, rope = (
        rows[..., : mla.LATENT],
        rows[..., mla.LATENT :] if kv_cache_rope is None else read(kv_cache_rope),
    )
    if ctkv_scale is not None:
        if cache_mode != mla.INT8_NZCACHE:
            raise RuntimeError("ctkv_scale is a tensor, but must be None: kv_cache is not int8")
        check_shape("ctkv_scale", ctkv_scale, (1,))
        latent = (latent * ctkv_scale.float()).to(dtype)
    return latent, rope
