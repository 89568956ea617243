"""What Python value each C type takes. ctypes would wrap or reinterpret a wrong one in silence."""

import ctypes
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex import _backends

_MAX_RANK = 8
_FLOAT32_MAX = torch.finfo(torch.float32).max

# Takes a name for errors, and a value. Returns the value to pass.
Convert = Callable[[str, Any], Any]


class CType(NamedTuple):
    ctype: Any
    convert: Convert
    described: bool = False  # whether the operator gets a descriptor made from the value


def _wrong_type(name: str, value: Any, wanted: str) -> TypeError:
    return TypeError(f"{name} is of type {type(value).__name__}, but must be {wanted}")


def _boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong_type(name, value, "a bool")
    return value


def _integer(ctype: Any) -> CType:
    bits = 8 * ctypes.sizeof(ctype)
    lowest = -(2 ** (bits - 1)) if ctype(-1).value < 0 else 0

    def convert(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise _wrong_type(name, value, "an int")
        if not lowest <= int(value) < lowest + 2**bits:
            raise ValueError(f"{name} is {value}, but must be from {lowest} to {lowest + 2**bits - 1}")
        return int(value)

    return CType(ctype, convert)


_int64 = _integer(ctypes.c_int64).convert


def _double(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _wrong_type(name, value, "a float")
    return float(value)


def _float(name: str, value: Any) -> float:
    number = _double(name, value)
    if _FLOAT32_MAX < abs(number) < math.inf:
        raise ValueError(f"{name} is {value}, but must fit a C float")
    return number


def _string(name: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise _wrong_type(name, value, "a str")
    if "\0" in value:
        raise ValueError(f"{name} holds a null character, at which C would cut it")
    return value.encode()


def _data_type(name: str, value: Any) -> int:
    if not isinstance(value, torch.dtype):
        raise _wrong_type(name, value, "a torch.dtype")
    return _backends.load("ascend").extension._data_type(value)


def _number(name: str, value: Any) -> bool | int | float | complex:
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return _int64(name, value)
    if not isinstance(value, numbers.Complex):
        raise _wrong_type(name, value, "a number")
    return float(value) if isinstance(value, numbers.Real) else complex(value)


def _check_holds_its_values(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} is a sparse, nested or quantized tensor, but must be a dense one")
    if tensor._python_dispatch:  # type: ignore[attr-defined]
        raise TypeError(
            f"{name} is a {type(tensor).__name__} that stands for other tensors, but must be a plain one"
        )
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        raise ValueError(f"{name} is a lazily negated, conjugated or zero tensor; pass its clone()")


def _scalar(name: str, value: Any) -> Any:
    """A number goes as a bool, int64, double or complex128; a CPU tensor of one element in its own dtype."""
    if not isinstance(value, Tensor):
        return _number(name, value)
    _check_holds_its_values(name, value)
    if not value.is_cpu or value.numel() != 1:
        raise ValueError(f"{name} is a tensor, so it must be on the CPU and have one element")
    return value.clone()


def _tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise _wrong_type(name, value, "a tensor")
    _check_holds_its_values(name, value)
    if value.device.type != "npu":
        raise ValueError(f"{name} is on {value.device}, but must be on an NPU")
    if value.dim() > _MAX_RANK:
        raise ValueError(f"{name} has {value.dim()} dimensions, but aclnn takes at most {_MAX_RANK}")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which an aclnn operator does not give. "
            "Call it in a torch.autograd.Function or under torch.no_grad()"
        )
    return value


def _list_of(convert: Convert) -> Convert:
    def convert_each(name: str, values: Any) -> list[Any]:
        if not isinstance(values, list | tuple):
            raise _wrong_type(name, values, "a list or tuple")
        return [convert(f"{name}[{index}]", value) for index, value in enumerate(values)]

    return convert_each


def _descriptor(convert: Convert) -> CType:
    return CType(ctypes.c_void_p, lambda name, value: None if value is None else convert(name, value), True)


C_TYPES = {
    "aclTensor*": _descriptor(_tensor),
    "aclTensorList*": _descriptor(_list_of(_tensor)),
    "aclScalar*": _descriptor(_scalar),
    "aclScalarList*": _descriptor(_list_of(_number)),
    "aclIntArray*": _descriptor(_list_of(_int64)),
    "aclFloatArray*": _descriptor(_list_of(_float)),
    "aclBoolArray*": _descriptor(_list_of(_boolean)),
    "aclDataType": CType(ctypes.c_int, _data_type),
    "bool": CType(ctypes.c_bool, _boolean),
    "float": CType(ctypes.c_float, _float),
    "double": CType(ctypes.c_double, _double),
    "char*": CType(ctypes.c_char_p, _string),
    "int": _integer(ctypes.c_int),
    "size_t": _integer(ctypes.c_size_t),
    **{
        f"{kind}{bits}_t": _integer(getattr(ctypes, f"c_{kind}{bits}"))
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
