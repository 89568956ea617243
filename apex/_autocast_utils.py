"""What autocast means for the layers.

On CUDA they follow Apex, and cast every floating argument to the autocast dtype. On any other device
they return the dtype that torch's own layer returns there.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_TORCH_LAYERS: dict[str, Callable[[Tensor], Tensor]] = {
    "layer_norm": lambda rows: F.layer_norm(rows, (1,)),
    "rms_norm": lambda rows: F.rms_norm(rows, (1,)),
    "softmax": lambda rows: rows.softmax(-1),
}
_torch_dtypes: dict[tuple[str, str, torch.dtype, torch.dtype], torch.dtype] = {}


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for this tensor's device, and would touch its dtype."""
    return (
        torch._C._is_any_autocast_enabled()
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
        and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    )


def _cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Cast each floating tensor to the autocast dtype of its device. Clients import this name from Apex."""
    if not torch._C._is_any_autocast_enabled():
        return args
    return tuple(
        arg.to(torch.get_autocast_dtype(arg.device.type))
        if isinstance(arg, Tensor) and autocasts(arg)
        else arg
        for arg in args
    )


def output_dtype(layer: str, input: Tensor) -> torch.dtype:
    """The dtype that a norm or softmax returns for an input that `autocasts`."""
    device_type = input.device.type
    autocast_dtype = torch.get_autocast_dtype(device_type)
    if device_type == "cuda":
        return autocast_dtype
    # The policy differs by device and by torch version, so ask torch, with a row that compile drops.
    if is_dynamo_compiling():
        return _TORCH_LAYERS[layer](input.new_zeros(1, 1)).dtype
    key = layer, device_type, input.dtype, autocast_dtype
    if key not in _torch_dtypes:
        _torch_dtypes[key] = _TORCH_LAYERS[layer](input.new_zeros(1, 1)).dtype
    return _torch_dtypes[key]
