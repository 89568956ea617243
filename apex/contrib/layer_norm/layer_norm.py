"""`FastLayerNorm`: the same kernels as `FusedLayerNorm`, under Apex's other interface."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from apex._ops.norm import apply_norm
from apex.normalization.fused_layer_norm import _NormFunction, mixed_dtype_fused_layer_norm_affine


class FastLayerNormFN(_NormFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        return apply_norm(ctx, x, gamma, beta, gamma.shape, epsilon, False, gamma.dtype, memory_efficient)


def _fast_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False
) -> Tensor:
    return mixed_dtype_fused_layer_norm_affine(x, weight, bias, weight.shape, epsilon, memory_efficient)


class FastLayerNorm(nn.Module):
    """LayerNorm over a last dimension of any size. The output has the weight's dtype."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        memory_efficient: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _fast_layer_norm(x, self.weight, self.bias, self.epsilon, self.memory_efficient)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.epsilon}"
