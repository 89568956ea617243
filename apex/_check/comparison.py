from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Runs an op on a device in a dtype, and returns its largest error; None if the op does not take that dtype.
Check = Callable[[torch.device, torch.dtype], float | None]


def largest_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """As a fraction of the largest value in the exact tensor. NaN if a result holds one."""
    pairs = zip(results, exact, strict=True)
    errors = [
        (ours.detach().cpu().double() - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs
    ]
    return torch.stack(errors).max().item()


def both_directions(function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Check:
    """Checks a function of random tensors, and its gradients. Float64 takes the plain PyTorch formula."""

    def check(device: torch.device, dtype: torch.dtype) -> float:
        values = [torch.randn(shape).to(dtype) for shape in shapes]
        ours = [value.to(device, copy=True).requires_grad_() for value in values]
        exact = [value.double().requires_grad_() for value in values]
        output, exact_output = function(*ours), function(*exact)
        grad = torch.randn(output.shape).to(dtype)
        return largest_error(
            (output, *torch.autograd.grad(output, ours, grad.to(device))),
            (exact_output, *torch.autograd.grad(exact_output, exact, grad.double())),
        )

    return check
