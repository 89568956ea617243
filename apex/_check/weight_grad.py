import torch

from apex._ops.weight_grad import accumulate_weight_grad

from .comparison import largest_error


def _into_float32(device: torch.device, dtype: torch.dtype) -> float:
    grad, input, before = (
        torch.randn(75, 104).to(dtype),
        torch.randn(75, 136).to(dtype),
        torch.randn(104, 136),
    )
    main_grad = before.to(device, copy=True)
    accumulate_weight_grad(main_grad, grad.to(device), input.to(device))
    return largest_error([main_grad], [before.double() + grad.double().t() @ input.double()])


CHECKS = {"weight gradient": _into_float32}
