"""Where torch_npu calls an operator too, CANN gets the same arguments from it and from us.

torch_npu's calls are proven on hardware. Each difference that a test allows is deliberate.
"""

import dataclasses
import re
from pathlib import Path

import amp_C
import cann
import pytest
import torch
import torch_npu

import apex.npu
from apex.optimizers import FusedAdam
from ascend.support import ROOT, in_new_process, randn

ops = torch.ops.apex


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


def arguments(operator, call):
    with cann.trace() as trace:
        call()
    return trace.call(operator).args


def assert_same(operator, theirs, ours, *, differing=(), statistics=(), our_operator=None):
    """`statistics` are rows of one tensor here, and tensors of their own in torch_npu."""
    theirs, ours = arguments(operator, theirs), arguments(our_operator or operator, ours)
    for name in statistics:
        ours[name] = dataclasses.replace(ours[name], offset=0, storage_shape=theirs[name].storage_shape)
    assert {name for name in theirs if theirs[name] != ours[name]} == set(differing), (theirs, ours)
    return theirs, ours


def check_layer_norm(our_operator, dtype, parameter_dtype):
    x, (weight, bias) = randn(6, 32, dtype=dtype), randn(2, 32, dtype=parameter_dtype)
    assert_same(
        "aclnnLayerNorm",
        lambda: torch.native_layer_norm(x, [32], weight, bias, 1e-3),
        lambda: ops.norm(x, weight, bias, [32], 1e-3, False, dtype),
        statistics=["meanOutOptional", "rstdOutOptional"],
        our_operator=our_operator,
    )


def test_layer_norm(dtype):
    """torch_npu gives the two operators one argument list. test_older_cann covers our aclnnLayerNorm."""
    check_layer_norm("aclnnFastLayerNorm", dtype, dtype)


def test_layer_norm_backward(dtype):
    x, grad, (weight, bias) = randn(6, 32, dtype=dtype), randn(6, 32, dtype=dtype), randn(2, 32, dtype=dtype)
    _, mean, rstd = torch.native_layer_norm(x, [32], weight, bias, 1e-3)
    stats = ops.norm(x, weight, bias, [32], 1e-3, False, dtype)[1]
    # The operator never reads the bias. Its docs want the gradients in the weight's dtype, not torch_npu's float32.
    _, ours = assert_same(
        "aclnnLayerNormBackward",
        lambda: torch.ops.aten.native_layer_norm_backward(
            grad, x, [32], mean, rstd, weight, bias, [True] * 3
        ),
        lambda: ops.norm_backward(grad, x, stats, weight, bias, [32], False, False, dtype, [True] * 2),
        statistics=["mean", "rstd"],
        differing=["biasOptional", *(["gradWeightOut", "gradBiasOut"] if dtype != torch.float32 else [])],
    )
    assert ours["biasOptional"] is None and ours["gradWeightOut"].dtype == ours["gradBiasOut"].dtype == dtype


def test_rms_norm(dtype):
    x, weight = randn(32, 7, dtype=dtype).t()[1:], randn(32, dtype=dtype)  # strided, and at an offset
    assert_same(
        "aclnnRmsNorm",
        lambda: torch_npu.npu_rms_norm(x, weight, 1e-3),
        lambda: ops.norm(x, weight, None, [32], 1e-3, True, dtype),
    )


def test_rms_norm_backward(dtype):
    x, grad, weight, rstd = (
        randn(6, 32, dtype=dtype),
        randn(6, 32, dtype=dtype),
        randn(32, dtype=dtype),
        randn(6, 1),
    )
    assert_same(
        "aclnnRmsNormGrad",
        lambda: torch.ops.npu.npu_rms_norm_backward(grad, x, weight, rstd),
        lambda: ops.norm_backward(grad, x, rstd.t(), weight, None, [32], True, False, dtype, [True, False]),
    )


def test_rope(dtype):
    t, (cos, sin) = randn(5, 2, 3, 64, dtype=dtype), randn(2, 5, 1, 1, 64, dtype=dtype)
    assert_same(
        "aclnnRotaryPositionEmbedding",
        lambda: torch_npu.npu_rotary_mul(t, cos, sin),
        lambda: ops.rope(t, cos, sin, None, False, False),
    )


def test_rope_backward(dtype):
    t, (cos, sin) = randn(5, 2, 3, 64, dtype=dtype), randn(2, 5, 1, 1, 64, dtype=dtype)
    assert_same(
        "aclnnRotaryPositionEmbeddingGrad",
        lambda: torch.ops.npu.npu_rotary_mul_backward(t, t, cos, sin),
        lambda: ops.rope(t, cos, sin, None, False, True),
    )


@pytest.mark.parametrize(("operator", "function"), [("aclnnCos", torch.cos), ("aclnnSin", torch.sin)])
def test_rope_tables(dtype, operator, function):
    t, angles = randn(5, 2, 3, 64, dtype=dtype), randn(5, 1, 1, 64)
    out = torch.empty_like(angles, dtype=dtype)
    assert_same(
        operator, lambda: function(angles, out=out), lambda: ops.rope(t, angles, None, None, False, False)
    )


def test_cast(dtype):
    x = randn(2, 3, 32, dtype=torch.half)
    with cann.trace() as trace:
        ops.norm(x, None, None, [32], 1e-3, True, dtype)
    assert trace.calls[0].args == arguments("aclnnCast", lambda: torch_npu.npu_dtype_cast(x, torch.float32))


def test_softmax(dtype):
    x = randn(2, 3, 4, 5000, dtype=dtype)
    assert_same("aclnnSoftmax", lambda: x.softmax(-1), lambda: ops.softmax(x, None, 1.0, False))
    assert_same(
        "aclnnSoftmaxBackward",
        lambda: torch._softmax_backward_data(x, x, -1, dtype),
        lambda: ops.softmax_backward(x, x, 1.0, False),
    )


def fused_softmax_arguments(forward, backward):
    scores, no_mask = randn(1, 4, 32, 32), torch.zeros(1, 1, 32, 32, dtype=torch.bool).npu()
    return [
        arguments("aclnnScaledMaskedSoftmax", lambda: forward(scores, no_mask)),
        arguments("aclnnScaledMaskedSoftmaxBackward", lambda: backward(scores, scores == 0)),
    ]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch_npu never calls these operators")
def test_fused_softmax():
    """torch_npu calls this pair on the Ascend 950 alone."""
    code = """
        from ascend.test_like_torch_npu import fused_softmax_arguments
        print(fused_softmax_arguments(
            lambda x, mask: torch_npu.npu_scaled_masked_softmax(x, mask, 0.3, False),
            lambda x, mask: torch.ops.npu.npu_scaled_masked_softmax_backward(x, x, mask, 0.3, False),
        ))
    """
    ours = fused_softmax_arguments(
        lambda x, _: ops.softmax(x, None, 0.3, False), lambda x, _: ops.softmax_backward(x, x, 0.3, False)
    )
    assert in_new_process(code, CANN_SOC="Ascend950PR_9599").strip() == str(ours)


def test_dense(dtype):
    x, weight, bias = randn(6, 32, dtype=dtype), randn(8, 32, dtype=dtype), randn(8, dtype=dtype)
    assert_same(
        "aclnnAddmm", lambda: torch_npu.npu_linear(x, weight, bias), lambda: ops.dense(x, weight, bias, False)
    )
    assert_same("aclnnMm", lambda: torch_npu.npu_linear(x, weight), lambda: ops.dense(x, weight, None, False))


def test_dense_obeys_allow_hf32(dtype):
    x = randn(6, 32, dtype=dtype)
    torch.npu.matmul.allow_hf32 = True
    try:
        assert arguments("aclnnMm", lambda: ops.dense(x, x, None, True))["cubeMathType"] == 3
    finally:
        torch.npu.matmul.allow_hf32 = False


def test_gelu(dtype):
    x, weight, y = randn(6, 32, dtype=dtype), randn(8, 32, dtype=dtype), randn(6, 8, dtype=dtype)
    assert_same(
        "aclnnGeluV2",
        lambda: torch_npu.npu_gelu(y, approximate="tanh"),
        lambda: ops.dense(x, weight, None, True),
    )
    assert_same(
        "aclnnGeluBackwardV2",
        lambda: torch.ops.npu.npu_gelu_backward(y, y, approximate="tanh"),
        lambda: ops.dense_backward(y, x, weight, y, [True] * 3),
    )


def test_weight_gradient(dtype):
    total, grad, x = randn(8, 32), randn(6, 8, dtype=dtype), randn(6, 32, dtype=dtype)
    assert_same(
        "aclnnInplaceAddmm",
        lambda: total.addmm_(grad.t(), x),
        lambda: ops.accumulate_weight_grad(total, grad, x),
    )


def test_adamw():
    param, exp_avg, exp_avg_sq = torch.nn.Parameter(randn(8)), randn(8), randn(8).abs()
    param.grad, step = randn(8), torch.ones(1, dtype=torch.int64).npu()
    options = {"lr": 0.3, "weight_decay": 0.2, "eps": 0.1}
    lists = [param.detach()], [param.grad], [exp_avg], [exp_avg_sq], [], [step]
    assert_same(
        "aclnnApplyAdamWV2",
        lambda: torch._fused_adamw_(*lists, beta1=0.7, beta2=0.8, amsgrad=False, maximize=False, **options),
        FusedAdam([param], betas=(0.7, 0.8), **options).step,
    )


def test_norms_of_a_list():
    wide, narrow = [randn(5), randn(9)], randn(5, dtype=torch.bfloat16)
    theirs, ours = assert_same(
        "aclnnForeachNorm",
        lambda: torch._foreach_norm(wide, 2.0),
        lambda: ops.multi_tensor_l2norm(wide),
        differing=["out"],  # ours have one dimension, for the concatenation that follows
    )
    assert tuple(dataclasses.replace(out, shape=(), strides=()) for out in ours["out"]) == theirs["out"]
    assert_same(
        "aclnnLinalgVectorNorm",
        lambda: torch.linalg.vector_norm(narrow, 2.0, [0], True, dtype=torch.float32),
        lambda: ops.multi_tensor_l2norm([narrow]),
    )


def test_scaling_a_list(dtype):
    tensors, flag = [randn(5, dtype=dtype), randn(9, dtype=dtype)], torch.zeros(1).int().npu()
    assert_same(
        "aclnnForeachNonFiniteCheckAndUnscale",
        lambda: torch._amp_foreach_non_finite_check_and_unscale_(tensors, randn(1), randn(1)),
        lambda: amp_C.multi_tensor_scale(0, flag, [tensors, tensors], 0.5),
    )


@pytest.mark.parametrize("rank", range(7))
def test_descriptors_of_each_rank(dtype, rank):
    x, out = randn(3, *[2] * rank, dtype=dtype)[1], randn(*[2] * rank, dtype=dtype)
    assert_same("aclnnAbs", lambda: torch.abs(x, out=out), lambda: apex.npu.operator("Abs")(x, out))


def test_every_declared_operator_is_compared_here():
    sources = "".join(path.read_text() for path in (ROOT / "csrc/ascend").glob("*.cpp"))
    declared = set(re.findall(r"^ACLNN\((\w+),", sources, re.MULTILINE))
    assert declared <= set(re.findall(r'"aclnn(\w+)"', Path(__file__).read_text()))
