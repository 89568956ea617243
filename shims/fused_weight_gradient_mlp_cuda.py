"""Apex's extension module behind Megatron's `gradient_accumulation_fusion`."""

import torch
from torch import Tensor

from apex._ops.weight_grad import accumulate_weight_grad


def _rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """Add `d_output.T @ input`, over all leading dimensions, to `d_weight`: float32 or the input's dtype."""
    accumulate_weight_grad(d_weight, _rows(d_output), _rows(input))


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
