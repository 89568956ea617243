"""Launchers for the C++ kernels in csrc/cpu: each allocates the outputs and makes one call."""

from .dense import beats_torch_linear, dense, dense_backward
from .norm import norm, norm_backward
from .rope import rope, rope_2d
from .softmax import softmax, softmax_backward
