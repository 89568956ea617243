"""Argument checks that the families share. Each error names the argument, what it got and what it wants."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"{name} has dtype {dtype}, but must be {_FLOAT_NAMES}")


def check_dtype(name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")


def check_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise shape_error(name, tensor, f"have shape {list(shape)}")


def may_overlap_itself(tensor: Tensor) -> bool:
    """False when each dimension steps past all that the finer ones reach, as in any slice or transpose."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def check_writable(name: str, tensor: Tensor) -> None:
    if may_overlap_itself(tensor):
        raise RuntimeError(f"{name} is expanded or overlaps itself, but must own each element it has")


def shape_error(name: str, tensor: Tensor, wanted: str) -> RuntimeError:
    return RuntimeError(f"{name} has shape {list(tensor.shape)}, but must {wanted}")
