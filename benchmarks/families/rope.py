from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from apex.transformer import functional
from benchmarks import liger, npu_peers
from benchmarks.case import Case, Settings, describe, layer_cases

SHAPES = [
    (1, 4, 32, 128),
    (128, 2, 12, 64),
    (512, 2, 32, 128),
    (2048, 1, 16, 64),
    (1024, 2, 20, 80),
    (2048, 4, 32, 128),
]
GPU_SHAPES = [(4096, 4, 32, 128), (1, 4, 32, 128), (4096, 8, 20, 80)]


def plain_cached(t: Tensor, cos_: Tensor, sin_: Tensor) -> Tensor:
    """What Megatron runs without fusion: the arithmetic is in the input's dtype."""
    first, second = t.chunk(2, -1)
    return t * cos_.to(t.dtype) + torch.cat((-second, first), -1) * sin_.to(t.dtype)


def plain(t: Tensor, freqs: Tensor) -> Tensor:
    return plain_cached(t, freqs.cos(), freqs.sin())


def plain_packed(t: Tensor, positions: Tensor, freqs: Tensor) -> Tensor:
    return plain(t, freqs[positions, 0])


def cases(settings: Settings) -> Iterator[Case]:
    for (tokens, batch, heads, channels), dtype in settings.with_dtypes(SHAPES, GPU_SHAPES):
        shape = tokens, batch, heads, channels = (
            settings.vary(tokens),
            batch,
            heads,
            settings.vary(channels, 16),
        )
        half = torch.outer(torch.arange(tokens), 10000 ** -(torch.arange(0, channels, 2) / channels))
        freqs = torch.cat((half, half), -1)[:, None, None].to(settings.device)
        cos, sin = freqs.cos().to(dtype), freqs.sin().to(dtype)
        starts = torch.arange(batch + 1, dtype=torch.int32, device=settings.device) * tokens
        positions = torch.arange(tokens, device=settings.device).repeat(batch)
        variants = {
            "RoPE, angles": (
                partial(functional.fused_apply_rotary_pos_emb, freqs=freqs),
                partial(plain, freqs=freqs),
                shape,
            ),
            "RoPE, cached": (
                partial(functional.fused_apply_rotary_pos_emb_cached, cos_=cos, sin_=sin),
                partial(plain_cached, cos_=cos, sin_=sin),
                shape,
            ),
            "RoPE, thd": (
                partial(functional.fused_apply_rotary_pos_emb_thd, cu_seqlens=starts, freqs=freqs),
                partial(plain_packed, positions=positions, freqs=freqs),
                (tokens * batch, heads, channels),
            ),
        }
        for family, (ours, theirs, size) in variants.items():
            x = settings.input(size, dtype)
            peers = npu_peers.rope(settings.device, theirs.keywords)
            if "cos_" in theirs.keywords:
                peers |= liger.rope(x, cos, sin)
            yield from layer_cases(
                settings, family, describe(size, dtype), ours, theirs, x, backward_reads=1, other_peers=peers
            )
