"""Megatron's `gradient_accumulation_fusion`, against the product and the addition that it replaces."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from apex._ops.weight_grad import accumulate_weight_grad
from benchmarks.case import Case, Settings, describe

# Rows, out_features and in_features.
SHAPES = [(64, 1024, 1024), (512, 768, 768), (333, 1001, 500), (2048, 3072, 768), (512, 4096, 4096)]


def unfused(main_grad: Tensor, grad: Tensor, input: Tensor) -> None:
    main_grad += grad.t() @ input  # rounds the product to 16 bits, which the fused op does not


def cases(settings: Settings) -> Iterator[Case]:
    if settings.variant != "plain":
        return
    for shape in SHAPES:
        rows, outs, ins = (settings.vary(size, 1 if size % 64 else 16) for size in shape)
        grad, input = (settings.input((rows, size), torch.bfloat16) for size in (outs, ins))
        arguments = torch.zeros(outs, ins, device=settings.device), grad, input
        label = describe((rows, outs, ins), torch.bfloat16)
        peers = {"eager": partial(unfused, *arguments)}
        yield Case("weight gradient", label, partial(accumulate_weight_grad, *arguments), dict(peers))
