from collections.abc import Iterator

from torch import nn

from apex.fused_dense import FusedDense, FusedDenseGeluDense
from benchmarks.case import Case, Settings, describe, layer_cases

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


def linear(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    layer = nn.Linear(1, 1)
    layer.weight, layer.bias = weight, bias  # type: ignore[assignment]
    return layer


def cases(settings: Settings) -> Iterator[Case]:
    if settings.variant in ("mixed", "memory-efficient"):
        return
    for (batch, *sizes), dtype in settings.with_dtypes(SHAPES, GPU_SHAPES):
        tokens, inputs, outputs = (settings.vary(size, 1 if size % 128 else 16) for size in sizes)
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
