"""Gradient clipping in two passes over all gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from apex._ops import multi_tensor
from apex._ops.checks import FLOAT_DTYPES
from apex._ops.list_op import mark_written
from apex.multi_tensor_apply._buckets import sort_into_buckets, total_norm


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, fused for the 2-norm, which it returns in at least float32."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    buckets = sort_into_buckets([grad for grad in [p.grad for p in parameters] if grad is not None])
    if not buckets:
        return torch.tensor(0.0)
    if float(norm_type) != 2 or any(bucket.dtype not in FLOAT_DTYPES for bucket in buckets):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)

    norm = total_norm(buckets)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the norm of the gradients is non-finite ({norm.item()}), so they cannot be clipped;"
            " error_if_nonfinite=False scales them by it anyway"
        )
    factor = (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)
    for bucket, grads in buckets.items():
        shards = bucket.shards(grads)
        multi_tensor.scale(shards, shards, None, *multi_tensor.tensor_and_number(factor, bucket.device))
        if bucket.mesh is not None:
            mark_written(grads)
    return norm
