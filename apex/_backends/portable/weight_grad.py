from torch import Tensor


def accumulate_weight_grad(main_grad: Tensor, grad: Tensor, input: Tensor) -> None:
    main_grad.addmm_(grad.to(main_grad.dtype).t(), input.to(main_grad.dtype))
