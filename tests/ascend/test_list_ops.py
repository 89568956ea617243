"""What the optimizers ask of CANN."""

import collections

import amp_C
import cann
import pytest
import torch
import torch_npu
from optimizer_cases import OPTIMIZERS, train
from torch import nn

from apex._backends import portable
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam


def parameters(count, dtype=torch.float32):
    params = [nn.Parameter(torch.ones(4, 8, dtype=dtype).npu()) for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def test_adamw_is_one_operator_a_tensor_and_is_told_the_steps_before():
    optimizer = FusedAdam(parameters(5), lr=0.5, weight_decay=0.25)
    optimizer.step()
    with cann.trace() as trace:
        optimizer.step()
    assert trace.launches == ["aclnnInplaceFillScalar"] + ["aclnnApplyAdamWV2"] * 5
    assert trace.call("aclnnInplaceFillScalar").args["value"] == 1
    assert (trace.calls[-1].args["lr"], trace.calls[-1].args["weightDecay"]) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("dtype", "operator", "calls"),
    [(torch.float32, "aclnnForeachNorm", 3), (torch.float16, "aclnnLinalgVectorNorm", 50 + 1)],
)
def test_clipping_takes_whole_lists_but_no_16_bit_norm(dtype, operator, calls):
    params = parameters(50, dtype)
    with cann.trace() as trace:
        clip_grad_norm_(params, 1.0)
    launches = collections.Counter(trace.launches)
    assert (launches[operator], launches["aclnnForeachNonFiniteCheckAndUnscale"]) == (calls, 2)
    assert not trace.syncs and not trace.uploads


def test_a_long_tensor_stays_out_of_foreach_norm():
    tensors = [torch.full((size,), 2.0).npu() for size in (9, 2049**2, 0, 16)]
    with cann.trace() as trace:
        norms = torch.ops.apex.multi_tensor_l2norm(tensors)
    assert norms.tolist() == [6, 4098, 0, 8]
    assert [name for name in trace.launches if "Norm" in name] == [
        "aclnnLinalgVectorNorm",
        "aclnnForeachNorm",
    ]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_never_waits_and_small_tensors_share_launches(name):
    def launches(count):
        optimizer = OPTIMIZERS[name](parameters(count))
        optimizer.step()
        with cann.trace() as trace:
            optimizer.step()
        assert not trace.syncs and not trace.uploads
        return len(trace.launches)

    assert launches(24) - launches(4) <= (20 if name in ("adam", "lamb") else 0)


def test_a_capturable_step_under_a_scaler_never_waits():
    optimizer = OPTIMIZERS["adam-master"](parameters(3, torch.float16))
    optimizer.grad_scale, optimizer.found_inf = torch.ones(()).npu(), torch.zeros(()).npu()
    with cann.trace() as trace:
        optimizer.step()
    assert trace.launches and not trace.syncs


@pytest.mark.parametrize("name", ["sgd", "lamb"])
def test_packed_and_lone_tensors_side_by_side(name):
    tensors = [torch.randn(2**18 + 1), *torch.randn(66, 3), torch.randn(600, 500).t(), torch.randn(5, 7).t()]
    results = []
    for device in ("npu", "cpu"):
        params = [nn.Parameter(tensor.to(device, copy=True)) for tensor in tensors]
        train(OPTIMIZERS[name](params), params, range(2))
        results.append([param.detach().cpu() for param in params])
    torch.testing.assert_close(*results)


def test_a_private_format_is_left_to_torch_npu(monkeypatch):
    """Its memory is in another order than its strides say."""
    seen = []
    monkeypatch.setattr(portable, "multi_tensor_scale", lambda inputs, *_: seen.extend(inputs))
    torch.npu.config.allow_internal_format = True
    try:
        blocked = torch_npu.npu_format_cast(torch.ones(20, 40).half().npu(), cann.FRACTAL_NZ)
    finally:
        torch.npu.config.allow_internal_format = False
    amp_C.multi_tensor_scale(0, torch.zeros(1).npu(), [[blocked], [blocked]], 2.0)
    assert len(seen) == 1 and seen[0] is blocked


def test_scaling_nothing_but_empty_tensors():
    flag, empty = torch.zeros(1, dtype=torch.int32).npu(), [torch.empty(0).npu()]
    amp_C.multi_tensor_scale(0, flag, [empty, empty], 2.0)
    assert amp_C.multi_tensor_l2norm(0, flag, [empty])[0].item() == flag.item() == 0


def test_a_cann_without_the_operators_takes_the_formula():
    code = """
        import torch, apex
        param = torch.nn.Parameter(torch.ones(2).npu())
        param.grad = torch.ones(2).npu()
        apex.optimizers.FusedAdam([param], lr=0.25, eps=0).step()
        print(round(param[0].item(), 5))
    """
    assert cann.run_python(code, hide=["aclnnApplyAdamWV2"]).strip() == "0.75"
