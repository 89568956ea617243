"""An aclnn operator as a Python function."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from apex import _backends
from apex._ops.checks import may_overlap_itself

from ._arguments import C_TYPES
from ._signature import Signature


class Operator:
    """Enqueues an aclnn operator on the current stream of its tensors' device.

    It takes the operator's C parameters, by position or by name, outputs included: the caller allocates
    those. None is a null pointer, and the default of a descriptor whose name ends in `Optional`.
    """

    def __init__(self, signature: Signature) -> None:
        for parameter in signature.parameters:
            if parameter.type not in C_TYPES:
                raise TypeError(
                    f"aclnn{signature.name} takes `{parameter}`, a type that apex.npu cannot pass"
                )
        self.signature = signature
        types = [C_TYPES[parameter.type] for parameter in signature.parameters]
        self._names = [parameter.name for parameter in signature.parameters]
        self._converters = [ctype.convert for ctype in types]
        self._described = {i: p.type for i, p in enumerate(signature.parameters) if types[i].described}
        self._defaults = {
            self._names[i]: None for i in self._described if self._names[i].endswith("Optional")
        }
        self._tensor_indices = [
            index for index, name in self._described.items() if name.startswith("aclTensor")
        ]
        self._output_indices = [self._names.index(name) for name in signature.outputs]
        self._launcher = _backends.load("ascend").extension._Launcher(f"aclnn{signature.name}")
        prototype = ctypes.CFUNCTYPE(
            ctypes.c_int, *(t.ctype for t in types), ctypes.c_void_p, ctypes.c_void_p
        )
        self._planner = prototype(self._launcher.planner())

    def __repr__(self) -> str:
        return f"<operator {self.signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Operator, (self.signature,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return torch._disable_dynamo(Operator.__call__)(self, *args, **kwargs)
        given = args if len(args) == len(self._names) and not kwargs else self._bind(args, kwargs)
        values = [
            convert(name, value)
            for convert, name, value in zip(self._converters, self._names, given, strict=True)
        ]
        self._check_devices(values)
        written: list[tuple[Tensor, Tensor]] = []
        for index in self._output_indices:
            values[index] = _writable(self._names[index], values[index], written)
        self._launcher.call(self._planner, values, self._described)
        for output, target in written:
            if target is not output:
                output.copy_(target)
            elif not output.is_inference():  # so that autograd notices if it had saved the old values
                torch.autograd.graph.increment_version(output)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest, named = self._names[len(args) :], self._defaults | kwargs
        if len(args) > len(self._names):
            raise TypeError(f"{self.signature} takes {len(self._names)} arguments, but got {len(args)}")
        if surplus := [name for name in kwargs if name not in rest]:
            raise TypeError(f"{self.signature} got an unknown or repeated argument: {', '.join(surplus)}")
        if missing := [name for name in rest if name not in named]:
            raise TypeError(f"{self.signature} got no argument for {', '.join(missing)}")
        return (*args, *(named[name] for name in rest))

    def _check_devices(self, values: list[Any]) -> None:
        device = None
        for index in self._tensor_indices:
            name, value = self._names[index], values[index]
            for tensor in [value] if isinstance(value, Tensor) else value or ():
                device = device or tensor.device
                if tensor.device != device:
                    raise ValueError(f"{name} is on {tensor.device}, but must be on {device} like the others")


def _writable(name: str, output: Any, written: list[tuple[Tensor, Tensor]]) -> Any:
    """Swaps a strided output for a contiguous copy, since many operators ignore an output's strides."""
    if not isinstance(output, Tensor):
        return output and [_writable(name, member, written) for member in output]
    target = output
    if not output.is_contiguous():
        if may_overlap_itself(output):
            raise ValueError(
                f"{name} has shape {list(output.shape)} and strides {list(output.stride())}, "
                "but an output must not be expanded or overlap itself"
            )
        target = output.contiguous()
    written.append((output, target))
    return target
