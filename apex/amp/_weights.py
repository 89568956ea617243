"""Each parameter's float32 master copy, if it has one, and the scale that its gradient carries."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from apex._ops import multi_tensor


class Weight:
    """A model's `parameter`, and the `master` that optimizers update: a float32 copy, or itself."""

    def __init__(self, parameter: Tensor, master: Tensor) -> None:
        self.parameter, self.master = parameter, master
        self.has_copy = master is not parameter
        self.scale: float | None = None  # of `parameter.grad`, until that is unscaled
        self.stepped = False  # whether `master.grad` has been used
        self.version: int | None = None  # of the parameter, when it last matched the master

    @torch.no_grad()
    def follow_parameter(self) -> None:
        """Take what a checkpoint or a broadcast wrote to the model, keeping the low bits of the rest."""
        if self.has_copy and self.version != self.parameter._version:
            unchanged = self.master.to(self.parameter.dtype) == self.parameter
            self.master.copy_(torch.where(unchanged, self.master, self.parameter))
            self.version = self.parameter._version

    def clear_gradients(self) -> None:
        self.parameter.grad = self.master.grad = self.scale = None


def _values(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def _multiply(batches: dict[tuple[torch.device, float], list[tuple[Tensor, Tensor]]]) -> list[Tensor]:
    """Write each source times its batch's factor to its target. Returns flags of what was not finite."""
    flags = []
    for (device, factor), pairs in batches.items():
        flags.append(torch.zeros(1, dtype=torch.int32, device=device))
        sources, targets = map(list, zip(*pairs, strict=True))
        multi_tensor.scale(sources, targets, flags[-1], None, factor)
    return flags


@torch.no_grad()
def scale_gradients(weights: Iterable[Weight], scale: float) -> None:
    """Get ready for a backward pass that adds gradients times `scale` to the parameters'."""
    batches = defaultdict(list)
    for weight in weights:
        parameter = weight.parameter
        if weight.has_copy:
            weight.follow_parameter()
            if weight.stepped or parameter.grad is None:  # None: the model's zero_grad was called
                weight.master.grad, weight.stepped = None, False
            if weight.scale is None:
                parameter.grad = None  # the master has had this one
        # Scaling it in place, not setting it aside, keeps it where DistributedDataParallel will reduce it.
        if parameter.grad is not None and (factor := scale / (weight.scale or 1.0)) != 1.0:
            batches[parameter.device, factor].append((_values(parameter.grad),) * 2)
        weight.scale = scale
    _multiply(batches)


@torch.no_grad()
def unscale_gradients(weights: Iterable[Weight]) -> list[Tensor]:
    """Give each master its true gradient. Returns flags, nonzero where an element was not finite."""
    batches, additions = defaultdict(list), []
    for weight in weights:
        parameter, master, scale = weight.parameter, weight.master, weight.scale
        if scale is None:
            continue
        weight.scale, source = None, parameter.grad
        if source is None:
            if master.grad is not None:  # from an earlier pass; now None can only come from zero_grad
                parameter.grad = torch.zeros_like(master.grad, dtype=parameter.dtype)
            continue
        target = source
        if weight.has_copy:
            target = source.float() if source.is_sparse else torch.empty_like(master)
            additions.append((master, target))
        batches[parameter.device, 1 / scale].append((_values(source), _values(target)))
    flags = _multiply(batches)
    for master, gradient in additions:
        master.grad = gradient if master.grad is None else master.grad.add_(gradient)
    return flags


@torch.no_grad()
def update_parameters(weights: list[Weight]) -> None:
    """Round the masters into the model."""
    if copied := [weight for weight in weights if weight.has_copy]:
        torch._foreach_copy_([weight.parameter for weight in copied], [weight.master for weight in copied])
    for weight in copied:
        weight.version = weight.parameter._version
