"""What follows a dense layer's products: GELU, and its gradient fused with the bias gradient.

The products, and adding the bias, stay with the vendor's BLAS.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._backends import portable

from .launch import Launch, describe, kernel, planner
from .partial_sums import PartialSums, count_shares
from .rows import load_floats, multiple, pipeline_stages, vector_size

# The tanh form of GELU is x * sigmoid(_LINEAR * x + _CUBIC * x³).
_LINEAR = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _gate(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(x * (x * x * _CUBIC + _LINEAR))


@kernel
def _gelu(
    input_ptr: tl.tensor, output_ptr: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, VECTOR: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < multiple(size, VECTOR)
    x = load_floats(input_ptr + at, inside)
    tl.store(output_ptr + at, x * _gate(x), mask=inside)


@planner
def _plan(device: torch.device, itemsize: int, size: int, width: int) -> Launch:
    block = 2048
    return Launch(
        _gelu,
        device,
        programs=triton.cdiv(size, block),
        threads=128,
        size=size,
        BLOCK=block,
        VECTOR=vector_size(itemsize, width),
    )


def dense(input: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> tuple[Tensor, Tensor | None]:
    shape = (*input.shape[:-1], weight.shape[0])
    # Written through `out`, the result is no view, which autograd would forbid changing in place.
    product = input.new_empty(shape)
    rows, out = input.reshape(-1, weight.shape[1]), product.view(-1, shape[-1])
    if bias is None:
        torch.mm(rows, weight.t(), out=out)
    else:
        torch.addmm(bias, rows, weight.t(), out=out)
    if not gelu:
        return product, None
    output = torch.empty_like(product)
    _plan(product.device, product.itemsize, product.numel(), shape[-1])(product, output)
    return output, product


@kernel
def _epilogue_backward(
    grad_ptr: tl.tensor,
    pre_gelu_ptr: tl.tensor,
    grad_product_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    shares: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program keeps one block of columns, and walks every `shares`-th tile of rows."""
    width = multiple(width, VECTOR)
    blocks = tl.num_programs(0) // shares
    share = (tl.program_id(0) // blocks).to(tl.int64)
    column = (tl.program_id(0) % blocks).to(width.dtype) * BLOCK + tl.arange(0, BLOCK)[None, :]
    grad_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in tl.range(share * ROWS, rows, shares * ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, inside = row * width + column, (row < rows) & (column < width)
        grad = load_floats(grad_ptr + at, inside)
        if pre_gelu_ptr is not None:
            x = load_floats(pre_gelu_ptr + at, inside)
            gate = _gate(x)
            grad *= gate + gate * (1 - gate) * x * (x * x * (3 * _CUBIC) + _LINEAR)
            tl.store(grad_product_ptr + at, grad, mask=inside)
        grad_bias += grad
    if grad_bias_ptr is not None:
        tl.store(grad_bias_ptr + share * width + column, tl.sum(grad_bias, 0)[None, :], mask=column < width)


@planner
def _plan_backward(device: torch.device, itemsize: int, rows: int, width: int) -> tuple[Launch, PartialSums]:
    block = min(triton.next_power_of_2(width), 256)
    tile_rows, blocks = 2048 // block, triton.cdiv(width, block)
    gpu, resident = describe(device), 4
    shares = count_shares(triton.cdiv(rows, tile_rows), resident * gpu.processors // blocks)
    launch = Launch(
        _epilogue_backward,
        device,
        programs=shares * blocks,
        threads=128,
        resident=resident,
        rows=rows,
        width=width,
        shares=shares,
        ROWS=tile_rows,
        BLOCK=block,
        STAGES=pipeline_stages(gpu, 2 * tile_rows * block * itemsize, resident),
        VECTOR=vector_size(itemsize, width),
    )
    return launch, PartialSums(device, shares, width)


def dense_backward(
    grad: Tensor, input: Tensor, weight: Tensor, pre_gelu: Tensor | None, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    width = weight.shape[0]
    grad_bias = grad.new_empty(width) if wanted[2] else None
    if pre_gelu is not None or grad_bias is not None:
        grad, grad_product = grad.contiguous(), None
        if pre_gelu is not None:
            pre_gelu, grad_product = pre_gelu.contiguous(), torch.empty_like(grad)
        launch, partial_sums = _plan_backward(grad.device, grad.itemsize, grad.numel() // width, width)
        buffer = partial_sums.buffer(grad_bias)
        launch(grad, pre_gelu, grad_product, buffer)
        partial_sums.finish((buffer, None), (grad_bias, None))
        if grad_product is not None:
            grad = grad_product
    grad_input, grad_weight, _ = portable.dense_backward(grad, input, weight, None, (*wanted[:2], False))
    return grad_input, grad_weight, grad_bias
