"""The steps of Adam, SGD and LAMB, each one launch for all its tensors."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from apex._backends.portable import adam_rule

from .launch import kernel
from .rows import load_floats
from .tensor_list import Table, block_at, chunk_start, find_chunk, number

Tensors = Sequence[Tensor]

# Four elements a thread. With more, float32 and 16-bit stores would trade them through shared memory.
BLOCK = tl.constexpr(1024)


@triton.jit
def _plus_decay(value: tl.tensor, param: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return tl.where(decay == 0, value, value + decay * param)  # 0 times an infinite parameter is NaN


@triton.jit
def _unless(skip_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    if skip_ptr is not None:
        count = tl.where(tl.load(skip_ptr) != 0, 0, count)
    return count


@kernel
def _adam(
    table_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    trust_ratios_ptr: tl.tensor,
    inv_scale_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    unbias1_ptr: tl.tensor,
    unbias2_ptr: tl.tensor,
    lr: tl.tensor,
    l2_decay: tl.tensor,
    beta1: tl.tensor,
    gain1: tl.tensor,
    beta2: tl.tensor,
    gain2: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    unbias1: tl.tensor,
    unbias2: tl.tensor,
    rows: tl.tensor,
    PARAM: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    GRAD: tl.constexpr,
    COPY: tl.constexpr,
    UNSCALED: tl.constexpr,
) -> None:
    """Adam, or half of LAMB: with `sums_ptr` it only measures the update; without GRAD, only applies it."""
    row, begin, count, narrow = find_chunk(table_ptr, rows)
    column, count = table_ptr + row, _unless(skip_ptr, count)
    lr, unbias1, unbias2 = number(lr_ptr, lr), number(unbias1_ptr, unbias1), number(unbias2_ptr, unbias2)
    inv_scale = number(inv_scale_ptr, 1.0)
    if trust_ratios_ptr is not None:
        lr *= tl.load(trust_ratios_ptr + row).to(tl.float32)

    for NARROW in tl.static_range(2):
        if narrow == NARROW:
            params = chunk_start(column, rows, begin, 0, PARAM, NARROW)
            firsts = chunk_start(column, rows, begin, 1, FIRST, NARROW)
            seconds = chunk_start(column, rows, begin, 2, SECOND, NARROW)
            if GRAD is not None:
                grads = chunk_start(column, rows, begin, 3, GRAD, NARROW)
            if COPY is not None:
                copies = chunk_start(column, rows, begin, 4, COPY, NARROW)
            if UNSCALED is not None:
                unscaled = chunk_start(column, rows, begin, 5, UNSCALED, NARROW)
            param_squares, update_squares = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)

            for start in range(0, count, BLOCK):
                at, inside = block_at(start, count, BLOCK, NARROW)
                param = load_floats(params + at, inside)
                first, second = load_floats(firsts + at, inside), load_floats(seconds + at, inside)
                if GRAD is not None:
                    grad = load_floats(grads + at, inside) * inv_scale
                    if UNSCALED is not None:
                        tl.store(unscaled + at, grad, mask=inside)
                    grad = _plus_decay(grad, param, l2_decay)
                    first, second = beta1 * first + gain1 * grad, beta2 * second + gain2 * grad * grad
                    tl.store(firsts + at, first, mask=inside)
                    tl.store(seconds + at, second, mask=inside)
                update = _plus_decay(unbias1 * first / (unbias2 * tl.sqrt(second) + eps), param, decay)
                if sums_ptr is not None:
                    param_squares += param * param
                    update_squares += tl.where(inside, update * update, 0.0)
                else:
                    param -= lr * update
                    tl.store(params + at, param, mask=inside)
                    if COPY is not None:
                        tl.store(copies + at, param, mask=inside)

            if sums_ptr is not None:
                tl.store(sums_ptr + tl.program_id(0), tl.sum(param_squares))
                tl.store(sums_ptr + tl.num_programs(0) + tl.program_id(0), tl.sum(update_squares))


def _adam_table(
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    grads: Tensors = (),
    copies: Tensors = (),
    unscaled: Tensors = (),
) -> Table:
    return Table(PARAM=params, FIRST=exp_avgs, SECOND=exp_avg_sqs, GRAD=grads, COPY=copies, UNSCALED=unscaled)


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
    rule = adam_rule(step if device_step is None else device_step, *options)
    unbias = [value.float() if isinstance(value, Tensor) else None for value in (rule.unbias1, rule.unbias2)]
    floats = [lr, *(1.0 if isinstance(value, Tensor) else value for value in rule)]
    table = _adam_table(params, exp_avgs, exp_avg_sqs, grads, copies, unscaled_grads)
    table.launch(_adam, None, None, inv_scale, skip, device_lr, *unbias, floats=floats)


def multi_tensor_lamb_moments(
    grads: Tensors,
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    inv_scale: Tensor | None,
    *options: Any,
) -> Tensor:
    table = _adam_table(params, exp_avgs, exp_avg_sqs, grads)
    sums = table.per_chunk(2)
    table.launch(_adam, sums, None, inv_scale, *[None] * 4, floats=[0.0, *adam_rule(*options)])
    return table.norms(sums)


def multi_tensor_lamb_update(
    params: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    trust_ratios: Tensor | None,
    lr: float,
    *options: Any,
) -> None:
    if trust_ratios is not None:
        trust_ratios = trust_ratios.contiguous()
    table = _adam_table(params, exp_avgs, exp_avg_sqs)
    table.launch(_adam, None, trust_ratios, *[None] * 5, floats=[lr, *adam_rule(*options)])


@kernel
def _sgd(
    table_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    inv_scale: tl.tensor,
    lr: tl.tensor,
    momentum: tl.tensor,
    gain: tl.tensor,
    decay_before: tl.tensor,
    decay_after: tl.tensor,
    rows: tl.tensor,
    GRAD: tl.constexpr,
    PARAM: tl.constexpr,
    BUFFER: tl.constexpr,
    COPY: tl.constexpr,
    NESTEROV: tl.constexpr,
    FIRST_RUN: tl.constexpr,
) -> None:
    row, begin, count, narrow = find_chunk(table_ptr, rows)
    column, count = table_ptr + row, _unless(skip_ptr, count)
    for NARROW in tl.static_range(2):
        if narrow == NARROW:
            grads = chunk_start(column, rows, begin, 0, GRAD, NARROW)
            params = chunk_start(column, rows, begin, 1, PARAM, NARROW)
            if BUFFER is not None:
                buffers = chunk_start(column, rows, begin, 2, BUFFER, NARROW)
            if COPY is not None:
                copies = chunk_start(column, rows, begin, 3, COPY, NARROW)

            for start in range(0, count, BLOCK):
                at, inside = block_at(start, count, BLOCK, NARROW)
                param = load_floats(params + at, inside)
                update = _plus_decay(load_floats(grads + at, inside) * inv_scale, param, decay_before)
                if BUFFER is not None:
                    velocity = update
                    if not FIRST_RUN:
                        velocity = momentum * load_floats(buffers + at, inside) + gain * update
                    tl.store(buffers + at, velocity, mask=inside)
                    update = update + momentum * velocity if NESTEROV else velocity
                param -= lr * _plus_decay(update, param, decay_after)
                tl.store(params + at, param, mask=inside)
                if COPY is not None:
                    tl.store(copies + at, param, mask=inside)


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
    decays = (0.0, weight_decay) if decay_after_momentum else (weight_decay, 0.0)
    floats = inv_scale, lr, momentum, 1 - dampening, *decays
    table = Table(GRAD=grads, PARAM=params, BUFFER=momentum_buffers, COPY=copies)
    table.launch(_sgd, skip, floats=floats, NESTEROV=nesterov, FIRST_RUN=first_run)
