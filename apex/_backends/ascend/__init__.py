"""Ascend NPUs: the ops are the adapters in csrc/ascend."""

from torch import Tensor

from .loader import extension
from .mla import mla_preprocess
from .multi_tensor import (
    multi_tensor_adam,
    multi_tensor_l2norm,
    multi_tensor_lamb_moments,
    multi_tensor_lamb_update,
    multi_tensor_scale,
    multi_tensor_sgd,
)

globals().update({name: adapter for name, adapter in vars(extension).items() if not name.startswith("_")})


def beats_torch_linear(input: Tensor, weight: Tensor) -> bool:
    return False  # torch_npu calls the same operator
