from collections.abc import Iterator

import torch
from torch import Tensor, nn

from apex.normalization import FusedLayerNorm, FusedRMSNorm
from benchmarks import liger, npu_peers
from benchmarks.case import Case, Settings, describe, layer_cases

# A few rows, cache-sized, beyond the caches, short rows and odd widths.
SHAPES = [
    (2, 2, 4096),
    (2, 8, 768),
    (4, 128, 1024),
    (8, 128, 4096),
    (16, 128, 768),
    (8, 256, 1001),
    (64, 1024, 64),
    (64, 256, 128),
    (4, 512, 5120),
    (8, 1024, 4096),
    (4, 1024, 4096),
    (2, 64, 16384),
]
GPU_SHAPES = [
    (16, 1024, 4096),
    (8, 1024, 5120),
    (64, 1024, 768),
    (2, 2, 4096),
    (8, 256, 1001),
    (4, 1024, 16384),
]


class Widened(nn.Module):
    """How a plain norm takes parameters of another dtype."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x.float())


def cases(settings: Settings) -> Iterator[Case]:
    for family, fused, plain in (
        ("LayerNorm", FusedLayerNorm, nn.LayerNorm),
        ("RMSNorm", FusedRMSNorm, nn.RMSNorm),
    ):
        for (batch, tokens, width), dtype in settings.with_dtypes(SHAPES, GPU_SHAPES):
            shape = batch, settings.vary(tokens), settings.vary(width, 1 if width % 2 else 16)
            where = settings.device, settings.parameter_dtype(dtype)
            ours = fused(shape[-1], memory_efficient=settings.variant == "memory-efficient").to(*where)
            theirs: nn.Module = plain(shape[-1], eps=ours.eps)
            for name, parameter in ours.named_parameters():
                setattr(theirs, name, parameter)
            if fused is FusedRMSNorm and where[1] != dtype and settings.variant == "mixed":
                theirs = Widened(theirs)
            x = settings.input(shape, torch.bfloat16 if settings.variant == "autocast" else dtype)
            peers = npu_peers.rms_norm(ours.weight, ours.eps) if fused is FusedRMSNorm else {}
            peers |= liger.norm(x, ours.weight, getattr(ours, "bias", None), ours.eps)
            yield from layer_cases(
                settings,
                family,
                describe(shape, x.dtype),
                ours,
                theirs,
                x,
                [*ours.parameters()],
                other_peers=peers,
            )
