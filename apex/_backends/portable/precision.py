import torch
from torch import Tensor


def math_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype that an op on these tensors computes in."""
    wide = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if wide else torch.float32
