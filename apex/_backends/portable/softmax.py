import torch
from torch import Tensor

from .precision import math_dtype


def future_keys(scores: Tensor) -> Tensor:
    """The causal mask, [queries, keys], in which the last query sees every key."""
    queries, keys = scores.shape[-2:]
    last_seen = torch.arange(queries, device=scores.device) + (keys - queries)
    return torch.arange(keys, device=scores.device) > last_seen[:, None]


def softmax(input: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    scores = input.to(math_dtype(input)) * scale
    hidden = None if mask is None else mask.bool()
    if causal:
        hidden = future_keys(input) if hidden is None else hidden | future_keys(input)
    if hidden is None:
        return scores.softmax(-1).to(input.dtype).contiguous()
    # A fully hidden row gets finite scores, or its NaNs would leak into the derivatives.
    scores = scores.masked_fill(hidden, -torch.inf).masked_fill(hidden.all(-1, keepdim=True), 0.0)
    return scores.softmax(-1).masked_fill(hidden, 0.0).to(input.dtype).contiguous()


def softmax_backward(grad: Tensor, output: Tensor, scale: float, causal: bool) -> Tensor:
    unused = output == 0
    probabilities = output.to(math_dtype(output))
    weighted = probabilities * grad.masked_fill(unused, 0.0)
    grad_input = (weighted - probabilities * weighted.sum(-1, keepdim=True)) * scale
    return grad_input.masked_fill(unused, 0.0).to(grad.dtype).contiguous()
