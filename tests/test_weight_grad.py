"""`main_grad += grad.T @ input`, through the module that Megatron calls."""

import pytest
import torch
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
from torch import bfloat16, float16, float32

WIDENING = [(bfloat16, float32), (float16, float32)]
DTYPES = [*WIDENING, (float32, float32), (bfloat16, bfloat16), (float16, float16)]


def tensors(target, rows, outs, ins, dtype=bfloat16, main_dtype=float32):
    torch.manual_seed(0)
    shapes = ((*rows, ins), dtype), ((*rows, outs), dtype), ((outs, ins), main_dtype)
    return [torch.randn(shape).to(target.device, dtype) for shape, dtype in shapes]


def accumulate_and_check(input, grad, main_grad):
    x, dy = (torch.atleast_2d(tensor.cpu().double()).flatten(0, -2) for tensor in (input, grad))
    before = main_grad.cpu().double()
    (wgrad_gemm_accum_fp32 if main_grad.dtype == float32 else wgrad_gemm_accum_fp16)(input, grad, main_grad)
    # In float32, this is far less than one rounding to 16 bits would cost.
    bound = 4 * torch.finfo(main_grad.dtype).eps * (before.abs() + dy.abs().t() @ x.abs())
    assert ((main_grad.cpu().double() - before - dy.t() @ x).abs() <= bound).all()


@pytest.mark.parametrize(("dtype", "main_dtype"), DTYPES)
@pytest.mark.parametrize(("rows", "outs", "ins"), [((), 1, 1), ((3, 5), 7, 33), ((64,), 48, 64)])
def test_each_dtype(target, rows, outs, ins, dtype, main_dtype):
    accumulate_and_check(*tensors(target, rows, outs, ins, dtype, main_dtype))


@pytest.mark.parametrize(("rows", "outs", "ins"), [(1031, 53, 70), (33, 1100, 136), (40, 101, 1090)])
def test_sizes_that_span_several_blocks(target, rows, outs, ins):
    accumulate_and_check(*tensors(target, (rows,), outs, ins))


@pytest.mark.parametrize("index", range(3), ids=["input", "grad", "main_grad"])
@pytest.mark.parametrize("layout", ["transposed", "sliced", "strided"])
def test_any_strides_and_nothing_written_around_main_grad(target, layout, index):
    arguments = tensors(target, (9,), 10, 24)
    height, width = arguments[index].shape
    surround = torch.full((50, 50), 7.0, dtype=arguments[index].dtype, device=target.device)
    view = {
        "transposed": surround.t()[:height, :width],
        "sliced": surround[1 : height + 1, 1 : width + 1],
        "strided": surround[:height, : 2 * width : 2],
    }[layout]
    arguments[index] = view.copy_(arguments[index])
    accumulate_and_check(*arguments)
    view.fill_(7)
    assert (surround.cpu() == 7).all()


def test_an_expanded_gradient(target):
    input, grad, main_grad = tensors(target, (9,), 10, 24)
    accumulate_and_check(input, grad[:1, :1].expand(9, 10), main_grad)
    accumulate_and_check(input, grad[:1].expand(9, 10), main_grad)


def test_main_grad_may_be_one_of_the_factors(target):
    _, grad, main_grad = tensors(target, (20,), 20, 20, float32)
    accumulate_and_check(main_grad, grad, main_grad)


def test_nan_reaches_only_its_own_row_and_column(target):
    input, grad, main_grad = tensors(target, (5,), 7, 9)
    input[4, 2] = grad[0, 3] = torch.nan
    wgrad_gemm_accum_fp32(input, grad, main_grad)
    expected = (torch.arange(7) == 3)[:, None] | (torch.arange(9) == 2)
    assert torch.equal(main_grad.cpu().isnan(), expected)


def test_autograd_notices_the_write(target):
    input, grad, main_grad = tensors(target, (5,), 7, 9)
    saved_it = (torch.ones_like(main_grad, requires_grad=True) * main_grad).sum()
    wgrad_gemm_accum_fp32(input, grad, main_grad)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_it.backward()


@pytest.mark.parametrize(("rows", "outs", "ins"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty(rows, outs, ins):
    main_grad = torch.ones(outs, ins)
    wgrad_gemm_accum_fp32(torch.ones(rows, ins).half(), torch.ones(rows, outs).half(), main_grad)
    assert (main_grad == 1).all()


def test_compiles():
    main_grad = torch.ones(3, 4)
    compiled = torch.compile(wgrad_gemm_accum_fp32, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.ones(5, 2, 4).bfloat16(), torch.ones(5, 2, 3).bfloat16(), main_grad)
    assert (main_grad == 11).all()
