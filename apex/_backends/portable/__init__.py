"""Every op in plain, differentiable PyTorch: for any device, float64, transforms and tracers."""

from .dense import beats_torch_linear, dense, dense_backward
from .mla import mla_preprocess
from .multi_tensor import (
    AdamRule,
    adam_rule,
    advance_lamb,
    lamb_updates,
    multi_tensor_adam,
    multi_tensor_l2norm,
    multi_tensor_lamb_moments,
    multi_tensor_lamb_update,
    multi_tensor_scale,
    multi_tensor_sgd,
)
from .norm import SMALLEST_DIVISOR, norm, norm_backward, row_shape, smallest_margin, undo_affine
from .precision import math_dtype
from .rope import empty_rope_output, rope, rope_2d, rope_2d_table_gradients, rope_table_gradients
from .softmax import future_keys, softmax, softmax_backward
from .weight_grad import accumulate_weight_grad
