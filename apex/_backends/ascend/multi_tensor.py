"""Ops on lists: aclnn's own operator where one fits, and otherwise the formula on packs of tensors.

No operator does LAMB, or reads a learning rate from the device. aclnnFusedSgd, from CANN 9.1, gives each
tensor to a single core. The formula costs a dozen launches a tensor, so small tensors share them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from apex._backends import portable

from .loader import extension

Tensors = Sequence[Tensor]

_LARGEST_PACKED = 2**18  # elements; from here on, moving them costs more than the launches saved
_PACK_LENGTH = 64


def _unless_unfusable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves to the portable back end what needs an operator that is missing, or a format to be undone."""

    @functools.wraps(function)
    def checked(*args: Any) -> Any:
        lists = [arg for arg in args if isinstance(arg, list | tuple)]
        if extension._has_list_operators() and not any(map(extension._any_has_private_format, lists)):
            return function(*args)
        return getattr(portable, function.__name__)(*args)

    return checked


def _packs(lists: Sequence[Tensors], written: Sequence[int]) -> Iterator[tuple[list[int], Any]]:
    """Yields row numbers, and lists of at most one tensor that stands for those rows. Skips empty rows."""
    sizes = list(map(Tensor.numel, lists[0]))
    small = [row for row, size in enumerate(sizes) if 0 < size <= _LARGEST_PACKED]
    groups = [small[start : start + _PACK_LENGTH] for start in range(0, len(small), _PACK_LENGTH)]
    for rows in groups + [[row] for row, size in enumerate(sizes) if size > _LARGEST_PACKED]:
        members = [[tensors[row] for row in rows] if tensors else [] for tensors in lists]
        if len(rows) == 1:
            yield rows, members
            continue
        packs = [[extension._pack(tensors)] if tensors else [] for tensors in members]
        yield rows, packs
        for position in written:
            if packs[position]:
                extension._unpack(packs[position][0], members[position])


def _split(pack: Tensor, rows: list[int], like: Tensors) -> Tensors:
    """A pack's rows, each shaped and ordered as in `like`."""
    if len(rows) == 1:
        return [pack]
    pieces = pack.split_with_sizes([like[row].numel() for row in rows])
    return [
        piece.as_strided(like[row].shape, like[row].stride()) for row, piece in zip(rows, pieces, strict=True)
    ]


@_unless_unfusable
def multi_tensor_l2norm(tensors: Tensors) -> Tensor:
    return torch.cat(extension._l2norms(tensors))


@_unless_unfusable
def multi_tensor_scale(*args: Any) -> None:
    extension._scale(*args)


@_unless_unfusable
def multi_tensor_adam(*args: Any) -> None:
    lists, (inv_scale, *on_device), (lr, step, *options) = args[:6], args[6:10], args[10:]
    bias_correction = options[-1]
    if bias_correction and all(tensor is None for tensor in on_device):
        rule = portable.adam_rule(step, *options)
        extension._adamw(
            *lists, inv_scale, step, lr, rule.beta1, rule.beta2, rule.eps, rule.l2_decay, rule.decay
        )
        return
    for _, packs in _packs(lists, written=range(1, 6)):
        portable.multi_tensor_adam(*packs, *args[6:])


@_unless_unfusable
def multi_tensor_sgd(*args: Any) -> None:
    for _, packs in _packs(args[:4], written=(1, 2, 3)):
        portable.multi_tensor_sgd(*packs, *args[4:])


@_unless_unfusable
def multi_tensor_lamb_moments(*args: Any) -> Tensor:
    lists, params, inv_scale, rule = args[:4], args[1], args[4], portable.adam_rule(*args[5:])
    param_norms = extension._l2norms(params)
    update_norms = list(param_norms)  # which is right for empty rows
    for rows, (grad, param, exp_avg, exp_avg_sq) in _packs(lists, written=(2, 3)):
        (update,) = portable.advance_lamb(grad, param, exp_avg, exp_avg_sq, inv_scale, rule)
        for row, norm in zip(rows, extension._l2norms(_split(update, rows, params)), strict=True):
            update_norms[row] = norm
    return torch.cat(param_norms + update_norms).view(2, -1)


@_unless_unfusable
def multi_tensor_lamb_update(*args: Any) -> None:
    lists, params, (trust_ratios, lr, *options) = args[:3], args[0], args[3:]
    if trust_ratios is None:
        for _, packs in _packs(lists, written=(0,)):
            portable.multi_tensor_lamb_update(*packs, *args[3:])
        return
    rule = portable.adam_rule(*options)
    for rows, (param, exp_avg, exp_avg_sq) in _packs(lists, written=()):
        (update,) = portable.lamb_updates(param, exp_avg, exp_avg_sq, rule)
        for row, piece in zip(rows, _split(update, rows, params), strict=True):
            params[row].addcmul_(piece, trust_ratios[row], value=-lr)
