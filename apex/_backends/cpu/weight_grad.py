import torch
from torch import Tensor

from apex._backends import portable

from . import library, product

_ROWS_WIDENED_AT_ONCE = 1024


def accumulate_weight_grad(main_grad: Tensor, grad: Tensor, input: Tensor) -> None:
    if main_grad.dtype is torch.float32 and product.kernel_wins_adding(grad.dtype, input.shape[1]):
        library.kernels.add_product(grad.t(), input.contiguous(), main_grad)
    elif grad.dtype is main_grad.dtype:
        portable.accumulate_weight_grad(main_grad, grad, input)
    else:  # torch's own 16-bit product would round
        for rows in zip(grad.split(_ROWS_WIDENED_AT_ONCE), input.split(_ROWS_WIDENED_AT_ONCE), strict=True):
            portable.accumulate_weight_grad(main_grad, *rows)
