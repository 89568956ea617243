"""A linear layer's weight gradient, added in place to a buffer that may be wider than the activations."""

from typing import Any

import torch
from torch import Tensor

from apex._ops.checks import check_dtype, check_float, check_shape, check_writable, shape_error
from apex._ops.op import Op


def _check(main_grad: Tensor, grad: Tensor, input: Tensor) -> None:
    check_float("input", input.dtype)
    check_dtype("grad", grad, input.dtype)
    wider = (torch.float32,) if input.dtype.itemsize == 2 else ()
    check_dtype("main_grad", main_grad, input.dtype, *wider)
    if input.dim() != 2:
        raise shape_error("input", input, "be [rows, in_features]")
    if grad.dim() != 2 or grad.shape[0] != input.shape[0]:
        raise shape_error("grad", grad, f"be [the input's {input.shape[0]} rows, out_features]")
    check_shape("main_grad", main_grad, (grad.shape[1], input.shape[1]))
    check_writable("main_grad", main_grad)


class _AccumulatingOp(Op):
    """Hands a back end a contiguous `main_grad` that shares no memory with the other two."""

    def kernel(self, *args: Any) -> None:
        main_grad, *factors = args
        self.select_backend(args)  # refuses a tensor that has no storage to compare
        check_writable("main_grad", main_grad)  # which its contiguous copy would pass
        storage = main_grad.untyped_storage()
        factors = [tensor.clone() if tensor.untyped_storage() is storage else tensor for tensor in factors]
        total = main_grad.contiguous()
        super().kernel(total, *factors)
        if total is not main_grad:
            main_grad.copy_(total)
        elif not main_grad.is_inference():  # kernels write through raw pointers
            torch.autograd.graph.increment_version(main_grad)


# main_grad += grad.T @ input. With a float32 `main_grad`, no partial sum is rounded to 16 bits.
accumulate_weight_grad = _AccumulatingOp(
    "accumulate_weight_grad(Tensor(a!) main_grad, Tensor grad, Tensor input) -> ()", _check, lambda *_: None
)
