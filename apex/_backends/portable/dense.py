import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def beats_torch_linear(input: Tensor, weight: Tensor) -> bool:
    return False


def dense(input: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> tuple[Tensor, Tensor | None]:
    output = F.linear(input, weight, bias)
    # Autograd forbids changing a view made inside an op in place, and F.linear's result can be one.
    output = output.clone(memory_format=torch.contiguous_format) if output._is_view() else output.contiguous()
    return (F.gelu(output, approximate="tanh"), output) if gelu else (output, None)


def dense_backward(
    grad: Tensor, input: Tensor, weight: Tensor, pre_gelu: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if pre_gelu is not None:
        grad = torch.ops.aten.gelu_backward(grad, pre_gelu, approximate="tanh")
    rows = math.prod(input.shape[:-1])
    grad = grad.reshape(rows, weight.shape[0])
    return (
        (grad @ weight).reshape(input.shape) if wanted[0] else None,
        grad.t() @ input.reshape(rows, weight.shape[1]) if wanted[1] else None,
        grad.sum(0) if wanted[2] else None,
    )
