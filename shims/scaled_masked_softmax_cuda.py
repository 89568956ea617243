"""Apex's extension module for softmax with a padding mask, as Megatron calls it."""

from scaled_softmax_cuda import backward
from torch import Tensor

from apex._ops.softmax import softmax
from apex.transformer.functional import FusedScaleMaskSoftmax

__all__ = ["backward", "forward", "get_batch_per_block"]

get_batch_per_block = FusedScaleMaskSoftmax.get_batch_per_block


def forward(input: Tensor, mask: Tensor, scale_factor: float | Tensor) -> Tensor:
    return softmax(input, mask, float(scale_factor), False)
