"""The functions of `amp_C`. Each takes a chunk size, which it ignores, an overflow flag and tensor lists."""

from collections.abc import Sequence

import torch
from torch import Tensor

from apex._ops import multi_tensor
from apex._ops.multi_tensor import tensor_and_number
from apex.multi_tensor_apply._lamb import clipping_factor, lamb_step

TensorLists = Sequence[Sequence[Tensor]]


def _has_tensors(tensor_lists: TensorLists, *counts: int) -> bool:
    if len(tensor_lists) not in counts:
        wanted = " or ".join(map(str, counts))
        raise RuntimeError(f"tensor_lists has {len(tensor_lists)} lists, but must have {wanted}")
    return any(len(tensors) for tensors in tensor_lists)


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The 2-norm of `[tensors]`, of shape [1], and that of each tensor, or of none without `per_tensor`.

    Sets the flag if the norm is infinite or NaN.
    """
    if _has_tensors(tensor_lists, 1):
        norms = multi_tensor.l2norm(tensor_lists[0])
    else:
        norms = noop_flag.new_zeros(0, dtype=torch.float32)
    total = torch.linalg.vector_norm(norms)
    noop_flag.logical_or_(total - total)  # 0, or NaN, which is true
    return total.view(1), norms if per_tensor else norms.new_empty(0)


def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: float | Tensor
) -> None:
    """Write `input * scale` for `[inputs, outputs]`. Sets the flag if an input is infinite or NaN."""
    if _has_tensors(tensor_lists, 2):
        multi_tensor.scale(*tensor_lists, noop_flag, *tensor_and_number(scale, noop_flag.device))


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """An Adam step on `[grads, params, exp_avgs, exp_avg_sqs]`; AdamW if `mode` is 1. Ignores the flag."""
    if _has_tensors(tensor_lists, 4):
        options = int(step), beta1, beta2, epsilon, weight_decay, bool(mode), bool(bias_correction)
        multi_tensor.adam(*tensor_lists, [], [], None, None, None, None, float(lr), *options)


def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
) -> None:
    """`multi_tensor_adam` that first multiplies the gradients by `inv_scale`, or does nothing if flagged.

    A fifth list holds float32 master weights, which are then stepped and copied to the parameters.
    """
    if _has_tensors(tensor_lists, 4, 5):
        grads, params, exp_avgs, exp_avg_sqs, *masters = tensor_lists
        stepped, copies = (masters[0], params) if masters else (params, [])
        lists = grads, stepped, exp_avgs, exp_avg_sqs, copies, grads
        options = beta1, beta2, epsilon, weight_decay, bool(mode), bool(bias_correction)
        multi_tensor.adam(*lists, inv_scale, noop_flag, lr, step, 1.0, 1, *options)


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
) -> None:
    """An SGD step on `[grads, params, momentum_buffers]`. Does nothing if the flag is set.

    The gradients count times `scale`. A fourth list receives copies of the new parameters.
    """
    if _has_tensors(tensor_lists, 3, 4):
        grads, params, buffers, *copies = tensor_lists
        lists = grads, params, buffers if momentum else [], copies[0] if copies else []
        switches = bool(nesterov), bool(first_run), bool(wd_after_momentum)
        multi_tensor.sgd(*lists, noop_flag, float(scale), float(lr), momentum, dampening, wd, *switches)


def multi_tensor_lamb(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = None,
) -> None:
    """A LAMB step on `[grads, params, exp_avgs, exp_avg_sqs]`. Ignores the flag."""
    if _has_tensors(tensor_lists, 4):
        clipping = clipping_factor(global_grad_norm, max_grad_norm) if max_grad_norm > 0 else None
        options = int(step), beta1, beta2, epsilon, weight_decay, bool(mode), bool(bias_correction)
        adaptive = bool(use_nvlamb or weight_decay)
        lamb_step(tensor_lists, clipping, float(lr), options, bool(grad_averaging), adaptive)
