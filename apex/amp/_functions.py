"""Decorators that choose the dtype of a user's function wherever autocast is on, as inside an O1 model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from apex._autocast_utils import autocasts

Function = Callable[..., Any]


@contextmanager
def disable_casts() -> Iterator[None]:
    """Turn autocast off, on every device."""
    with torch._C._DisableAutocast():
        yield


def _is_cast(value: Any) -> bool:
    return isinstance(value, Tensor) and autocasts(value)


def _casting(function: Function, choose_dtype: Callable[[list[Tensor]], torch.dtype]) -> Function:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not (tensors := list(filter(_is_cast, tree_leaves((args, kwargs))))):
            return function(*args, **kwargs)
        dtype = choose_dtype(tensors)
        args, kwargs = tree_map(lambda value: value.to(dtype) if _is_cast(value) else value, (args, kwargs))
        with torch.autocast(tensors[0].device.type, enabled=False):
            return function(*args, **kwargs)

    return wrapper


def half_function(fn: Function) -> Function:
    return _casting(fn, lambda tensors: torch.get_autocast_dtype(tensors[0].device.type))


def float_function(fn: Function) -> Function:
    return _casting(fn, lambda _: torch.float32)


def promote_function(fn: Function) -> Function:
    """Cast the floating arguments to the widest of their dtypes."""
    return _casting(fn, lambda tensors: functools.reduce(torch.promote_types, (t.dtype for t in tensors)))


def register_half_function(module: Any, name: str) -> None:
    setattr(module, name, half_function(getattr(module, name)))


def register_float_function(module: Any, name: str) -> None:
    setattr(module, name, float_function(getattr(module, name)))


def register_promote_function(module: Any, name: str) -> None:
    setattr(module, name, promote_function(getattr(module, name)))
