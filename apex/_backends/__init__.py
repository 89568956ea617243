"""Which back end serves which device.

A back end is a module with a function per op, of the op's name and arguments. It gets checked arguments
of any strides, never an empty or float64 tensor, and returns new tensors laid out as the op's fake says.
One that cannot load raises ImportError, naming the command that fixes it.
"""

import importlib
import os
import warnings
from types import ModuleType

import torch

from apex._backends import portable

_NAME_BY_DEVICE_TYPE = {"cpu": "cpu", "cuda": "triton", "npu": "ascend"}
_FORCEABLE = ("portable", "triton")


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


class _BackendByDevice(dict[torch.device, ModuleType]):
    def __missing__(self, device: torch.device) -> ModuleType:
        if forced := os.environ.get("APEX_BACKEND"):
            if forced not in _FORCEABLE:
                raise ValueError(f"APEX_BACKEND is {forced!r}, but must be {' or '.join(_FORCEABLE)}")
            return self.setdefault(device, load(forced))
        try:
            backend = load(_NAME_BY_DEVICE_TYPE.get(device.type, "portable"))
        except ImportError as error:
            if not any(known.type == device.type for known in self):
                warnings.warn(f"apex runs unfused on {device.type} tensors: {error}", stacklevel=1)
            backend = portable
        return self.setdefault(device, backend)


by_device = _BackendByDevice()
