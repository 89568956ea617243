"""Apex's multi-tensor functions, which clients call through `multi_tensor_applier`."""

from apex.multi_tensor_apply._functions import (
    multi_tensor_adam,
    multi_tensor_adam_capturable,
    multi_tensor_adam_capturable_master,
    multi_tensor_l2norm,
    multi_tensor_lamb,
    multi_tensor_scale,
    multi_tensor_sgd,
)

__all__ = [
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_l2norm",
    "multi_tensor_lamb",
    "multi_tensor_scale",
    "multi_tensor_sgd",
]
