"""Launchers for the C++ kernels in csrc/cpu: each allocates the outputs and makes one call."""

from .dense import beats_torch_linear, dense, dense_backward
from .mla import mla_preprocess
from .multi_tensor import (
    multi_tensor_adam,
    multi_tensor_l2norm,
    multi_tensor_lamb_moments,
    multi_tensor_lamb_update,
    multi_tensor_scale,
    multi_tensor_sgd,
)
from .norm import norm, norm_backward, smallest_margin
from .rope import rope, rope_2d
from .softmax import softmax, softmax_backward
from .weight_grad import accumulate_weight_grad
