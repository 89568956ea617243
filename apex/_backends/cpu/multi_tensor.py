from typing import Any

import torch
from torch import Tensor

from apex._backends.portable import adam_rule

from . import library

Tensors = list[Tensor]


def _sizes(tensors: Tensors) -> list[int]:
    """A list that went through the buckets knows them already."""
    return getattr(tensors, "sizes", None) or list(map(Tensor.numel, tensors))


def _number(tensor: Tensor | None, default: float) -> Any:
    return default if tensor is None else tensor.item()


def multi_tensor_l2norm(tensors: Tensors) -> Tensor:
    norms = tensors[0].new_empty(len(tensors), dtype=torch.float32)
    library.kernels.multi_tensor_l2norm(_sizes(tensors), tensors, norms)
    return norms


def multi_tensor_scale(
    inputs: Tensors, outputs: Tensors, overflow: Tensor | None, device_factor: Tensor | None, factor: float
) -> None:
    factor = _number(device_factor, factor)
    if factor == 1 and outputs is inputs and overflow is None:  # gradients that need no clipping
        return
    if library.kernels.multi_tensor_scale(_sizes(inputs), inputs, outputs, factor) and overflow is not None:
        overflow.fill_(1)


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
    if not skip:
        lists = grads, params, exp_avgs, exp_avg_sqs, copies, unscaled_grads
        rule = adam_rule(_number(device_step, step), *options)
        library.kernels.multi_tensor_adam(
            _sizes(params), *lists, _number(inv_scale, 1), _number(device_lr, lr), rule
        )


def multi_tensor_sgd(
    grads: Tensors,
    params: Tensors,
    momentum_buffers: Tensors,
    copies: Tensors,
    skip: Tensor | None,
    *options: Any,
) -> None:
    if not skip:
        library.kernels.multi_tensor_sgd(_sizes(params), grads, params, momentum_buffers, copies, *options)


def multi_tensor_lamb_moments(
    grads: Tensors,
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    inv_scale: Tensor | None,
    *options: Any,
) -> Tensor:
    norms = params[0].new_empty((2, len(params)), dtype=torch.float32)
    lists = grads, params, exp_avgs, exp_avg_sqs
    library.kernels.multi_tensor_lamb_moments(
        _sizes(params), *lists, norms, _number(inv_scale, 1), adam_rule(*options)
    )
    return norms


def multi_tensor_lamb_update(
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    trust_ratios: Tensor | None,
    lr: float,
    *options: Any,
) -> None:
    if trust_ratios is not None:
        trust_ratios = trust_ratios.float().contiguous()
    lists = params, exp_avgs, exp_avg_sqs
    library.kernels.multi_tensor_lamb_update(_sizes(params), *lists, trust_ratios, lr, adam_rule(*options))
