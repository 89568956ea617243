import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .precision import math_dtype

Tensors = Sequence[Tensor]


class AdamRule(NamedTuple):
    """The numbers of one Adam or LAMB step, worked out in float64 for every back end.

    grad += l2_decay · param
    exp_avg = beta1 · exp_avg + gain1 · grad
    exp_avg_sq = beta2 · exp_avg_sq + gain2 · grad²
    update = unbias1 · exp_avg / (unbias2 · √exp_avg_sq + eps) + decay · param
    """

    l2_decay: float
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    eps: float
    decay: float
    unbias1: Any  # both are tensors if the step is one
    unbias2: Any


def adam_rule(
    step: int | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    bias_correction: bool,
    grad_averaging: bool = True,
) -> AdamRule:
    def bias(beta: float) -> Any:
        if not bias_correction or beta == 0:
            return 1.0
        if isinstance(step, Tensor):  # in float32, 1 - beta**step would lose three digits
            return -torch.expm1(step.reshape(()) * math.log(beta))
        return 1 - beta**step

    if bias_correction and not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise RuntimeError(f"betas are {(beta1, beta2)}, but must be in [0, 1) for bias correction")
    if bias_correction and not isinstance(step, Tensor) and step < 1:
        raise RuntimeError(f"step is {step}, but must count from 1")
    l2_decay, decay = (0.0, weight_decay) if decoupled else (weight_decay, 0.0)
    gain1 = 1 - beta1 if grad_averaging else 1.0
    return AdamRule(
        l2_decay, beta1, gain1, beta2, 1 - beta2, eps, decay, bias(beta1) ** -1, bias(beta2) ** -0.5
    )


def _rows(*lists: Tensors) -> Iterator[list[Any]]:
    """The tensors at each index, all in one shape; None for a list that is empty."""
    for index, first in enumerate(lists[0]):
        row = [tensors[index] if tensors else None for tensors in lists]
        yield [t if t is None or t.shape == first.shape else t.view(first.shape) for t in row]


def _scalar(tensor: Tensor | None, default: float) -> Any:
    return default if tensor is None else tensor.reshape(())


def _store(skip: Tensor | None, *pairs: tuple[Tensor | None, Tensor]) -> None:
    for target, value in pairs:
        if target is not None:
            target.copy_(value if skip is None else torch.where(skip.reshape(()) != 0, target, value))


def _plus_decay(value: Tensor, param: Tensor, decay: float) -> Tensor:
    return value.add(param, alpha=decay) if decay else value


def _moments(
    rule: AdamRule, grad: Tensor, param: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor
) -> list[Tensor]:
    grad = _plus_decay(grad, param, rule.l2_decay)
    return [
        (exp_avg.to(grad.dtype) * rule.beta1).add_(grad, alpha=rule.gain1),
        (exp_avg_sq.to(grad.dtype) * rule.beta2).addcmul_(grad, grad, value=rule.gain2),
    ]


def _update(rule: AdamRule, param: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor) -> Tensor:
    divisor = exp_avg_sq.sqrt().mul_(rule.unbias2).add_(rule.eps)
    return _plus_decay((exp_avg * rule.unbias1).div_(divisor), param, rule.decay)


def _norm(tensor: Tensor) -> Tensor:
    # Not vector_norm: on the CPU it adds in order, and is 1% off at a hundred million elements.
    return tensor.to(math_dtype(tensor)).square().sum().sqrt()


def multi_tensor_l2norm(tensors: Tensors) -> Tensor:
    return torch.stack([_norm(tensor) for tensor in tensors])


def multi_tensor_scale(
    inputs: Tensors, outputs: Tensors, overflow: Tensor | None, device_factor: Tensor | None, factor: float
) -> None:
    for input, output in _rows(inputs, outputs):
        if overflow is not None:
            overflow.masked_fill_(~input.isfinite().all(), 1)
        output.copy_(input.to(math_dtype(input, output)) * _scalar(device_factor, factor))


def multi_tensor_adam(
    grads: Tensors,
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    copies: Tensors,
    unscaled_grads: Tensors,
    inv_scale: Tensor | None,
    skip: Tensor | None,
    device_lr: Tensor | None,
    device_step: Tensor | None,
    lr: float,
    step: int,
    *options: Any,
) -> None:
    rule = adam_rule(_scalar(device_step, step), *options)
    for grad, param, exp_avg, exp_avg_sq, copy, unscaled in _rows(
        grads, params, exp_avgs, exp_avg_sqs, copies, unscaled_grads
    ):
        grad = grad.to(math_dtype(grad, param, exp_avg, exp_avg_sq))
        if inv_scale is not None:
            grad = grad * inv_scale.reshape(())
        first, second = _moments(rule, grad, param, exp_avg, exp_avg_sq)
        new = param - _update(rule, param, first, second).mul_(_scalar(device_lr, lr))
        _store(skip, (param, new), (copy, new), (exp_avg, first), (exp_avg_sq, second), (unscaled, grad))


def multi_tensor_sgd(
    grads: Tensors,
    params: Tensors,
    momentum_buffers: Tensors,
    copies: Tensors,
    skip: Tensor | None,
    inv_scale: float,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    first_run: bool,
    decay_after_momentum: bool,
) -> None:
    before, after = (0.0, weight_decay) if decay_after_momentum else (weight_decay, 0.0)
    for grad, param, buffer, copy in _rows(grads, params, momentum_buffers, copies):
        update = velocity = _plus_decay(grad.to(math_dtype(grad, param, buffer)) * inv_scale, param, before)
        if buffer is not None:
            if not first_run:
                velocity = (buffer.to(update.dtype) * momentum).add_(update, alpha=1 - dampening)
            update = update.add(velocity, alpha=momentum) if nesterov else velocity
        new = param - _plus_decay(update, param, after) * lr
        _store(skip, (param, new), (copy, new), (buffer, velocity))


def advance_lamb(
    grads: Tensors,
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    inv_scale: Tensor | None,
    rule: AdamRule,
) -> Iterator[Tensor]:
    """Advance each row's moments, and yield its update."""
    for param, grad, exp_avg, exp_avg_sq in _rows(params, grads, exp_avgs, exp_avg_sqs):
        dtype = math_dtype(grad, param, exp_avg, exp_avg_sq)
        grad = (grad.to(dtype) * _scalar(inv_scale, 1.0)).to(dtype)  # a float64 scale would widen a 0-d one
        first, second = _moments(rule, grad, param, exp_avg, exp_avg_sq)
        _store(None, (exp_avg, first), (exp_avg_sq, second))
        yield _update(rule, param, first, second)


def lamb_updates(
    params: Tensors, exp_avgs: Tensors, exp_avg_sqs: Tensors, rule: AdamRule
) -> Iterator[Tensor]:
    for param, exp_avg, exp_avg_sq in _rows(params, exp_avgs, exp_avg_sqs):
        dtype = math_dtype(param, exp_avg, exp_avg_sq)
        yield _update(rule, param, exp_avg.to(dtype), exp_avg_sq.to(dtype))


def multi_tensor_lamb_moments(
    grads: Tensors,
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    inv_scale: Tensor | None,
    *options: Any,
) -> Tensor:
    updates = advance_lamb(grads, params, exp_avgs, exp_avg_sqs, inv_scale, adam_rule(*options))
    return torch.stack([*map(_norm, params), *map(_norm, updates)]).view(2, -1)


def multi_tensor_lamb_update(
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    trust_ratios: Tensor | None,
    lr: float,
    *options: Any,
) -> None:
    for row, update in enumerate(lamb_updates(params, exp_avgs, exp_avg_sqs, adam_rule(*options))):
        params[row].copy_(params[row] - update.mul_(lr if trust_ratios is None else trust_ratios[row] * lr))
