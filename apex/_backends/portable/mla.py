from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apex._backends import mla

from .norm import norm
from .rope import rope

# 512 products of at most 255 * 128 sum exactly in float32, which every device can multiply.
_EXACT_TERMS = 512


def rms_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    return norm(x, gamma, beta, gamma.shape, epsilon, True, torch.float32)[0]


def to_int8(values: Tensor) -> Tensor:
    """Round to float16 and then to an integer, as the Ascend kernels do."""
    return values.half().float().nan_to_num(0.0).clamp(-128, 127).round().to(torch.int8)


def _quantise(y: Tensor, projection: mla.Projection, quant_mode: int) -> tuple[Tensor, Tensor]:
    """The integers to multiply, as floats, and the scale of each token's product."""
    if projection.quant_scale is not None and projection.quant_offset is not None:
        codes = to_int8(y * projection.quant_scale.float().reciprocal() + projection.quant_offset)
        return codes.float(), torch.where(y.isnan().any(1, keepdim=True), torch.nan, 1.0).float()
    if quant_mode == mla.PER_TOKEN_SYMM:
        scale = y.abs().amax(1, keepdim=True) / 127
        return to_int8(y * scale.reciprocal()).float(), scale
    lowest = y.amin(1, keepdim=True).clamp(max=0)
    scale = (y.amax(1, keepdim=True).clamp(min=0) - lowest) / 255
    offset = (-128 - lowest * scale.reciprocal()).round().nan_to_num(0.0).clamp(-128, 127)
    return to_int8(y * scale.reciprocal() + offset) - offset, scale


def _multiply(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` times an NZ weight's transpose, a range of columns at a time, summed in `dtype`."""
    _, strips, rows, width = weight.shape
    x = F.pad(x, (0, strips * width - x.shape[1]))
    total = x.new_zeros((x.shape[0], rows), dtype=dtype)
    for columns, part in zip(x.split(_EXACT_TERMS, 1), weight[0].split(_EXACT_TERMS // width), strict=True):
        total = total + F.linear(columns, mla.from_nz(part).float()).to(dtype)
    return total


def project(x: Tensor, projection: mla.Projection, quant_mode: int, epsilon: float) -> Tensor:
    y = rms_norm(x, projection.gamma, projection.beta, epsilon)
    if projection.descale is None:
        return _multiply(y.to(x.dtype).float(), projection.weight, torch.float32).to(x.dtype)
    codes, scale = _quantise(y, projection, quant_mode)
    product = _multiply(codes, projection.weight, torch.int32)
    if projection.bias is not None:
        product = product + projection.bias
    return (product.float() * mla.decode_descale(projection.descale) * scale).to(x.dtype)


def absorb(q_nope: Tensor, wuk: Tensor) -> Tensor:
    """Multiply each head of [tokens, heads, 128] by its own matrix."""
    matrices = mla.from_nz(wuk) if wuk.dim() == 4 else wuk
    return torch.bmm(q_nope.transpose(0, 1).float(), matrices.float()).transpose(0, 1).to(q_nope.dtype)


def _rotate(heads: Tensor, call: mla.Arguments) -> Tensor:
    cos, sin = call.cos[:, None, None], call.sin[:, None, None]
    return rope(heads[:, None], cos, sin, None, False, False)[:, 0]


def write_caches(call: mla.Arguments, caches: list[tuple[Tensor, Tensor]]) -> None:
    """Store each token's rows at its slot, without the host having to see the slots.

    A token with no slot repeats another's write, or if there is none restores slot 0. Tokens that
    share a slot all write the last one's row, so that their order cannot matter.
    """
    size = mla.block_size(call.kv_cache, call.cache_mode)
    slots = call.slotmapping.long()
    slots = torch.where(slots < call.kv_cache.shape[0] * size, slots, -1)
    ordered, order = slots.sort(stable=True)
    slots = torch.where(slots >= 0, slots, ordered[-1:])
    tokens = order[torch.searchsorted(ordered, slots, right=True) - 1]
    any_slot, slots = ordered[-1:] >= 0, slots.clamp(min=0)
    for cache, rows in caches:
        cache = mla.by_slot(cache, call.cache_mode)
        rows = rows[tokens].unflatten(1, cache.shape[2:])
        cache[slots // size, slots % size] = torch.where(any_slot, rows, cache[0, 0])


def mla_preprocess(*args: Any) -> tuple[Tensor, Tensor | None]:
    call = mla.Arguments(*args)
    if call.input.shape[0] == 0:
        return mla.empty_queries(call)
    down = project(call.input, call.down, call.quant_mode, call.epsilon)
    q = project(down[:, mla.KV :], call.up, call.quant_mode, call.epsilon).unflatten(1, (-1, mla.HEAD))
    q_nope, q_rope = absorb(q[..., : mla.NOPE], call.wuk), _rotate(q[..., mla.NOPE :], call)
    latent = rms_norm(down[:, : mla.LATENT], call.gamma2, None, call.epsilon)
    k_rope = _rotate(down[:, None, mla.LATENT : mla.KV], call)[:, 0]
    if call.ctkv_scale is not None and call.q_nope_scale is not None:
        q_nope = to_int8(q_nope.float() * call.q_nope_scale.float()[:, None])
        latent = to_int8(latent * call.ctkv_scale.float().reciprocal())
    latent = latent.to(call.kv_cache.dtype)

    if call.kv_cache_rope is None:
        write_caches(call, [(call.kv_cache, torch.cat((latent, k_rope), 1))])
        return torch.cat((q_nope, q_rope), 2).contiguous(), None
    write_caches(call, [(call.kv_cache, latent), (call.kv_cache_rope, k_rope)])
    return q_nope.contiguous(), q_rope
