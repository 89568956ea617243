"""Norms, scaling and the optimizers' steps, each over whole lists of tensors.

A number that may live on the device comes twice: where the tensor `device_x` is given, it replaces `x`.
A step whose `skip` is not zero writes nothing. `copies` receive the new parameters in their own dtype,
which is how float32 master weights reach a 16-bit model.
"""

from typing import Any

import torch
from torch import Tensor

from apex._backends import portable
from apex._ops.list_op import ListOp


def _fake_l2norm(tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_empty(len(tensors), dtype=portable.math_dtype(*tensors))


def _fake_lamb_moments(
    grads: list[Tensor], params: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor], *_: Any
) -> Tensor:
    dtype = portable.math_dtype(*grads, *params, *exp_avgs, *exp_avg_sqs)
    return params[0].new_empty((2, len(params)), dtype=dtype)


_ADAM_OPTIONS = (
    "int step, float beta1, float beta2, float eps, float weight_decay, bool decoupled, bool bias_correction"
)

# The 2-norm of each tensor.
l2norm = ListOp("multi_tensor_l2norm(Tensor[] tensors) -> Tensor", _fake_l2norm)

# An output may be its input. `overflow` becomes 1 if an input is infinite or NaN, and is never cleared.
scale = ListOp(
    "multi_tensor_scale(Tensor[] inputs, Tensor(a!)[] outputs, Tensor(b!)? overflow, Tensor? device_factor,"
    " float factor) -> ()"
)

# `unscaled_grads`, which may be `grads`, receive the gradients times `inv_scale`.
adam = ListOp(
    "multi_tensor_adam(Tensor[] grads, Tensor(a!)[] params, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs,"
    " Tensor(d!)[] copies, Tensor(e!)[] unscaled_grads, Tensor? inv_scale, Tensor? skip, Tensor? device_lr,"
    f" Tensor? device_step, float lr, {_ADAM_OPTIONS}) -> ()",
    optional=("copies", "unscaled_grads"),
)

# Without `momentum_buffers` there is no momentum. On the `first_run` they are only written.
sgd = ListOp(
    "multi_tensor_sgd(Tensor[] grads, Tensor(a!)[] params, Tensor(b!)[] momentum_buffers,"
    " Tensor(c!)[] copies, Tensor? skip, float inv_scale, float lr, float momentum, float dampening,"
    " float weight_decay, bool nesterov, bool first_run, bool decay_after_momentum) -> ()",
    optional=("momentum_buffers", "copies"),
)

# LAMB has two halves, between which the norms of sharded tensors are summed over ranks. The first advances
# the moments, and returns the norms of the parameters above those of their updates. The second works the
# updates out again, which moves less memory than keeping them would.
lamb_moments = ListOp(
    "multi_tensor_lamb_moments(Tensor[] grads, Tensor[] params, Tensor(a!)[] exp_avgs,"
    f" Tensor(b!)[] exp_avg_sqs, Tensor? inv_scale, {_ADAM_OPTIONS}, bool grad_averaging) -> Tensor",
    _fake_lamb_moments,
)
lamb_update = ListOp(
    "multi_tensor_lamb_update(Tensor(a!)[] params, Tensor[] exp_avgs, Tensor[] exp_avg_sqs,"
    f" Tensor? trust_ratios, float lr, {_ADAM_OPTIONS}) -> ()",
    per_row="trust_ratios",
)


def tensor_and_number(value: float | Tensor, device: torch.device) -> tuple[Tensor | None, Any]:
    """The two arguments for a number that may live on the device. Neither costs a sync."""
    if not isinstance(value, Tensor):
        return None, value
    if value.is_cpu and device.type != "cpu":
        return None, value.item()
    return value.to(device), 1
