from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from apex.fused_dense import FusedDense, FusedDenseGeluDense
from benchmarks.case import Case, Settings, describe, layer_cases, read_once

# Batch, tokens, in_features, and out_features or the hidden width.
SHAPES = [
    (1, 1, 4096, 4096),
    (2, 2, 2048, 2048),
    (2, 4, 1024, 4096),
    (2, 8, 128, 128),
    (4, 16, 256, 1024),
    (4, 64, 333, 1001),
    (8, 128, 768, 3072),
    (4, 128, 1024, 1024),
    (2, 64, 768, 768),
]
GPU_SHAPES = [(8, 1024, 1024, 4096), (2, 8, 128, 128)]
# Decoding in bfloat16: rows, in_features and out_features.
FEW_ROWS = [(1, 4096, 4096), (2, 2048, 8192), (4, 8192, 2048), (8, 4096, 4096), (16, 4096, 11008)]
# Multiply-adds. On most processors torch's float16 backward manages about a billion a second.
LARGEST_FLOAT16 = 2**25


def linear(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    layer = nn.Linear(1, 1)
    layer.weight, layer.bias = weight, bias  # type: ignore[assignment]
    return layer


def few_row_cases(settings: Settings) -> Iterator[Case]:
    for rows, *sizes in FEW_ROWS:
        rows, (inputs, outputs) = min(settings.vary(rows), 16), (settings.vary(size, 16) for size in sizes)
        layer = FusedDense(inputs, outputs, dtype=torch.bfloat16)
        x, weight = settings.input((rows, inputs), torch.bfloat16), layer.weight.detach()
        yield Case(
            "FusedDense, few rows",
            describe((rows, inputs, outputs), torch.bfloat16),
            partial(layer, x),
            {"eager": partial(F.linear, x, weight, layer.bias)},
            partial(read_once, [weight]),
            nbytes=weight.nbytes,
        )


def cases(settings: Settings) -> Iterator[Case]:
    if settings.variant in ("mixed", "memory-efficient"):
        return
    on_cpu = settings.device.type == "cpu"
    if on_cpu and settings.variant in ("plain", "strided") and torch.bfloat16 in settings.dtypes:
        yield from few_row_cases(settings)
    for (batch, *sizes), dtype in settings.with_dtypes(SHAPES, GPU_SHAPES):
        tokens, inputs, outputs = (settings.vary(size, 1 if size % 128 else 16) for size in sizes)
        if on_cpu and settings.parameter_dtype(dtype) is torch.float16:
            tokens = max(1, min(tokens, LARGEST_FLOAT16 // (batch * inputs * outputs)))
        where = settings.device, settings.parameter_dtype(dtype)
        dense, mlp = (
            FusedDense(inputs, outputs).to(*where),
            FusedDenseGeluDense(inputs, outputs, inputs).to(*where),
        )
        plain_mlp = nn.Sequential(
            linear(mlp.weight1, mlp.bias1), nn.GELU("tanh"), linear(mlp.weight2, mlp.bias2)
        )
        label = f"{describe((batch * tokens, inputs, outputs), dtype)}"
        for ours, theirs in ((dense, linear(dense.weight, dense.bias)), (mlp, plain_mlp)):
            x = settings.input((batch, tokens, inputs), dtype)
            yield from layer_cases(
                settings, type(ours).__name__, label, ours, theirs, x, [*ours.parameters()], None
            )
