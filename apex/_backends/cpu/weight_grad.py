import torch
from torch import Tensor

from apex._backends import portable

from . import library

_ROWS_WIDENED_AT_ONCE = 1024


def accumulate_weight_grad(main_grad: Tensor, grad: Tensor, input: Tensor) -> None:
    if grad.dtype is main_grad.dtype:
        portable.accumulate_weight_grad(main_grad, grad, input)
    elif library.isa == "avx512bf16" and grad.dtype is torch.bfloat16:
        grad, input = (factor if factor.stride(1) == 1 else factor.contiguous() for factor in (grad, input))
        library.kernels.accumulate_weight_grad(main_grad, grad, input)
    else:  # with no instruction for 16-bit products, the platform's float32 product is the fastest
        for rows in zip(grad.split(_ROWS_WIDENED_AT_ONCE), input.split(_ROWS_WIDENED_AT_ONCE), strict=True):
            portable.accumulate_weight_grad(main_grad, *rows)
