"""One LAMB step from its two ops, for both `FusedLAMB` and `amp_C`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._ops import multi_tensor


def clipping_factor(grad_norm: Tensor, max_grad_norm: float) -> Tensor:
    return torch.where(grad_norm > max_grad_norm, max_grad_norm / grad_norm, 1.0)


def lamb_step(
    lists: Sequence[Sequence[Tensor]],
    clipping: Tensor | None,
    lr: float,
    options: tuple[Any, ...],
    grad_averaging: bool,
    adaptive: bool,
    whole_norms: Callable[[Tensor], Tensor] = lambda norms: norms,
) -> None:
    """`lists` are the gradients, parameters and both moments; `options` are those that Adam has too."""
    norms = multi_tensor.lamb_moments(*lists, clipping, *options, grad_averaging)
    trust_ratios = None
    if adaptive:
        norms = whole_norms(norms)
        trust_ratios = torch.where(norms.all(0), norms[0] / norms[1], 1.0)
    multi_tensor.lamb_update(*lists[1:], trust_ratios, lr, *options)
