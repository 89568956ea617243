"""The LayerNorms with `sequence_parallel_enabled`, which tells a trainer to all-reduce their gradients.

The flag is set on the module and on its parameters, and changes no computation.
"""

from typing import Any

from torch import nn

from apex import normalization
from apex.contrib import layer_norm
from apex.normalization.fused_layer_norm import Shape


def _mark(module: nn.Module, sequence_parallel_enabled: bool) -> None:
    for owner in (module, *module.parameters()):
        owner.sequence_parallel_enabled = sequence_parallel_enabled  # type: ignore[attr-defined]


class FusedLayerNorm(normalization.FusedLayerNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        sequence_parallel_enabled: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, **options)
        _mark(self, sequence_parallel_enabled)


class MixedFusedLayerNorm(normalization.MixedFusedLayerNorm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        sequence_parallel_enabled: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, **options)
        _mark(self, sequence_parallel_enabled)


class FastLayerNorm(layer_norm.FastLayerNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, *, sequence_parallel_enabled: bool = False, **options: Any
    ) -> None:
        super().__init__(hidden_size, eps, **options)
        _mark(self, sequence_parallel_enabled)
