"""Ascend NPUs: the ops are the adapters in csrc/ascend."""

from torch import Tensor

from .loader import load_extension

extension = load_extension()
globals().update({name: adapter for name, adapter in vars(extension).items() if not name.startswith("_")})


def beats_torch_linear(input: Tensor, weight: Tensor) -> bool:
    return False  # torch_npu calls the same operator
