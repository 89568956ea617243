from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from apex.transformer.enums import AttnMaskType
from apex.transformer.functional import FusedScaleMaskSoftmax
from benchmarks import liger, npu_peers
from benchmarks.case import Case, Settings, describe, layer_cases

SHAPES = [
    (2, 8, 1, 512),
    (8, 8, 64, 64),
    (4, 12, 128, 128),
    (2, 16, 512, 512),
    (4, 12, 197, 197),
    (1, 4, 2048, 2048),
]
GPU_SHAPES = [(2, 16, 2048, 2048), (2, 8, 1, 512), (16, 16, 512, 512), (4, 12, 197, 197)]
SCALE = 0.125


def plain(scores: Tensor, mask: Tensor) -> Tensor:
    """What Megatron runs without fusion."""
    return (scores.float() * SCALE).masked_fill(mask, -10000.0).softmax(-1).to(scores.dtype)


def cases(settings: Settings) -> Iterator[Case]:
    for kind in AttnMaskType:
        module = FusedScaleMaskSoftmax(False, True, kind, True, torch.masked_fill, True, SCALE)  # type: ignore[arg-type]
        for (batch, heads, queries, keys), dtype in settings.with_dtypes(SHAPES, GPU_SHAPES):
            keys = settings.vary(keys)
            queries = 1 if queries == 1 else keys
            if kind is AttnMaskType.causal:
                mask = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
            else:
                lengths = torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1))
                mask = (torch.arange(keys) >= lengths).repeat(1, 1, queries, 1)
            mask, x = mask.to(settings.device), settings.input((batch, heads, queries, keys), dtype)
            ours = partial(module, mask=None if kind is AttnMaskType.causal else mask)
            label = f"{kind.name} {describe(x.shape, dtype)}"
            peers = npu_peers.softmax(mask, SCALE) | liger.softmax(x, mask, SCALE)
            yield from layer_cases(
                settings, "Softmax", label, ours, partial(plain, mask=mask), x, other_peers=peers
            )
