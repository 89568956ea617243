"""The GPU back end. It keeps to Triton 3.0's portable language, which MetaX and ROCm also compile."""

try:
    import triton
except ImportError as error:
    raise ImportError(
        "Triton is missing. On NVIDIA GPUs run `pip install triton`; MetaX and ROCm ship their own builds"
    ) from error

from apex._backends.portable import beats_torch_linear, smallest_margin

from .dense import dense, dense_backward
from .mla import mla_preprocess
from .multi_tensor import multi_tensor_l2norm, multi_tensor_scale
from .norm import norm, norm_backward
from .optimizer import (
    multi_tensor_adam,
    multi_tensor_lamb_moments,
    multi_tensor_lamb_update,
    multi_tensor_sgd,
)
from .rope import rope, rope_2d
from .softmax import softmax, softmax_backward
from .weight_grad import accumulate_weight_grad
