from collections.abc import Callable

import torch
from torch import Tensor, nn

from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD

from .comparison import Check, largest_error

_SHAPES = (33, 640), (777,), (5,)


def _updates(prepare: Callable[[list[nn.Parameter]], Callable[[], object]]) -> Check:
    """Checks the parameters and gradients after two calls of what `prepare` returns."""

    def run(values: list[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        params = [nn.Parameter(value[0].to(device, dtype, copy=True)) for value in values]
        call = prepare(params)
        for step in (1, 2):
            grads = [value[step].to(device, dtype, copy=True) for value in values]
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            call()
        return [*(param.detach() for param in params), *grads]

    def check(device: torch.device, dtype: torch.dtype) -> float:
        values = [torch.randn(3, *shape).to(dtype) for shape in _SHAPES]
        return largest_error(run(values, device, dtype), run(values, torch.device("cpu"), torch.float64))

    return check


CHECKS = {
    "FusedAdam": _updates(lambda params: FusedAdam(params, 0.5, weight_decay=0.1).step),
    "FusedAdam, capturable": _updates(
        lambda params: FusedAdam(params, 0.5, capturable=True, master_weights=True).step
    ),
    "FusedSGD": _updates(lambda params: FusedSGD(params, 0.5, momentum=0.9, weight_decay=0.1).step),
    "FusedLAMB": _updates(lambda params: FusedLAMB(params, 0.5).step),
    "clip_grad_norm_": _updates(lambda params: lambda: clip_grad_norm_(params, 10)),
}
