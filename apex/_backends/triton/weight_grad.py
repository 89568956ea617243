"""Adds a product of 16-bit matrices to a float32 one, through cuBLAS where torch can ask that of it."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._backends import portable

from .launch import Launch, describe, kernel, planner
from .rows import as_rows, multiple, pipeline_stages, vector_size

_BLAS_WIDENS = torch.__version__ >= "2.11"  # earlier, addmm's `out_dtype` may refuse a float32 addend
_BAND = tl.constexpr(8)  # tiles down a band; programs sweep a band together, to share loads in the cache


@kernel
def _accumulate(
    main_grad_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    input_ptr: tl.tensor,
    rows: tl.tensor,
    outs: tl.tensor,
    ins: tl.tensor,
    grad_stride: tl.tensor,
    input_stride: tl.tensor,
    ROWS: tl.constexpr,
    OUTS: tl.constexpr,
    INS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """A program owns one tile of `main_grad`, and walks all the rows."""
    outs, ins = multiple(outs, VECTOR), multiple(ins, VECTOR)
    per_band = _BAND * tl.cdiv(ins, INS)
    top, within = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(outs, OUTS) - top, _BAND)
    out = (top + within % height) * OUTS + tl.arange(0, OUTS)
    column = within // height * INS + tl.arange(0, INS)[None, :]

    row = tl.arange(0, ROWS)[:, None]
    grad_stride = multiple(grad_stride, VECTOR).to(tl.int64)
    input_stride = multiple(input_stride, VECTOR).to(tl.int64)
    grad_at, input_at = grad_ptr + row * grad_stride + out[None, :], input_ptr + row * input_stride + column
    total = tl.zeros((OUTS, INS), tl.float32)
    for first in range(0, rows, ROWS):
        grad = tl.load(grad_at, mask=(row < rows - first) & (out[None, :] < outs), other=0.0)
        input = tl.load(input_at, mask=(row < rows - first) & (column < ins), other=0.0)
        total = tl.dot(tl.trans(grad), input, total)
        grad_at += ROWS * grad_stride
        input_at += ROWS * input_stride

    at, inside = (
        main_grad_ptr + out[:, None].to(tl.int64) * ins + column,
        (out[:, None] < outs) & (column < ins),
    )
    tl.store(at, tl.load(at, mask=inside, other=0.0) + total, mask=inside)


@planner
def _plan(
    device: torch.device, rows: int, outs: int, ins: int, grad_stride: int, input_stride: int
) -> Launch:
    gpu = describe(device)
    tile, step = 128 if outs * ins >= 128 * 128 * gpu.processors // 2 else 64, 64
    return Launch(
        _accumulate,
        device,
        programs=triton.cdiv(outs, tile) * triton.cdiv(ins, tile),
        threads=2 * tile,
        num_stages=min(3, pipeline_stages(gpu, 2 * 2 * tile * step)),
        rows=rows,
        outs=outs,
        ins=ins,
        grad_stride=grad_stride,
        input_stride=input_stride,
        ROWS=step,
        OUTS=tile,
        INS=tile,
        VECTOR=vector_size(2, outs, ins, grad_stride, input_stride),
    )


@functools.cache
def _is_ampere_or_later(device: torch.device) -> bool:
    return describe(device).vendor == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def accumulate_weight_grad(main_grad: Tensor, grad: Tensor, input: Tensor) -> None:
    if main_grad.dtype == grad.dtype:
        return portable.accumulate_weight_grad(main_grad, grad, input)
    if _BLAS_WIDENS and grad.device.type == "cuda" and _is_ampere_or_later(grad.device):
        torch.ops.aten.addmm.dtype_out(main_grad, grad.t(), input, torch.float32, out=main_grad)
        return None
    (grad, grad_rows), (input, input_rows) = as_rows(grad), as_rows(input)
    launch = _plan(grad.device, grad.shape[0], *main_grad.shape, grad_rows.stride, input_rows.stride)
    return launch(main_grad, grad, input)
