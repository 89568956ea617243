"""The optimizers' arithmetic on every back end, against torch.optim and a float64 LAMB."""

import io
from functools import partial

import pytest
import torch
from optimizer_cases import (
    OPTIMIZERS,
    ReferenceLAMB,
    assert_follows,
    assert_same_bits,
    awkward_parameters,
    everything,
    give_gradients,
    train,
)
from torch import nn
from torch.optim import SGD, Adam, AdamW

from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD


def pair(ours, reference, only_ours=None, **options):
    return partial(ours, **options, **only_ours or {}), partial(reference, **options)


def plain_adam(params, **options):
    return ReferenceLAMB(params, adaptive=False, max_grad_norm=None, **options)


LONG_RUNS = {
    "adamw": pair(FusedAdam, AdamW, lr=0.01, weight_decay=0.1),
    "adam-l2-capturable-master": pair(
        FusedAdam,
        Adam,
        {"adam_w_mode": False, "capturable": True, "master_weights": True},
        lr=0.01,
        weight_decay=0.1,
    ),
    "sgd": pair(FusedSGD, SGD, lr=0.01, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "lamb": pair(FusedLAMB, ReferenceLAMB, lr=0.01),
}
SHORT_RUNS = {
    "adam-l2": pair(FusedAdam, Adam, {"adam_w_mode": False}, lr=0.1, weight_decay=0.3, eps=0.01),
    "adam-no-momentum": pair(FusedAdam, Adam, {"capturable": True}, lr=0.125, betas=(0.0, 0.5)),
    "adam-biased": pair(FusedAdam, plain_adam, lr=0.01, eps=1e-8, weight_decay=0.1, bias_correction=False),
    "adam-capturable": pair(FusedAdam, AdamW, {"capturable": True}, lr=0.1, weight_decay=0.1),
    "adam-master": pair(FusedAdam, AdamW, {"master_weights": True}, lr=1e-4, weight_decay=0.1),
    "sgd-plain": pair(FusedSGD, SGD, lr=0.1),
    "sgd-nesterov": pair(FusedSGD, SGD, lr=0.1, momentum=0.5, nesterov=True, weight_decay=0.1),
    "lamb-l2": pair(FusedLAMB, ReferenceLAMB, lr=0.1, adam_w_mode=False, grad_averaging=False),
    "lamb-no-decay": pair(FusedLAMB, ReferenceLAMB, lr=0.1, weight_decay=0, max_grad_norm=0, eps=0.1),
    "nvlamb": pair(
        FusedLAMB,
        ReferenceLAMB,
        lr=0.1,
        weight_decay=0,
        use_nvlamb=True,
        bias_correction=False,
        max_grad_norm=99,
    ),
}


@pytest.mark.parametrize("name", LONG_RUNS)
def test_follows_its_reference_for_100_steps(target, name):
    assert_follows(*LONG_RUNS[name], awkward_parameters(target.device), 100)


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_each_option_follows_its_reference(target, name):
    assert_follows(*SHORT_RUNS[name], awkward_parameters(target.device), 3)


@pytest.mark.parametrize("name", LONG_RUNS)
def test_long_strided_and_unaligned_parameters(target, name):
    flat = torch.randn(20_500).to(target.device)
    tensors = flat[1:20_002], flat[20_003:20_063].view(6, 10)[:, ::2], flat[20_100:20_160].view(6, 10).t()
    before = flat.clone()

    def give(params, step):
        for param in params:  # contiguous, and so in another order than the transposed parameter
            param.grad = torch.randn(param.shape).to(param.device)

    assert_follows(*LONG_RUNS[name], [nn.Parameter(tensor) for tensor in tensors], 2, give)
    for gap in (slice(0, 1), slice(20_002, 20_003), slice(20_004, 20_063, 2), slice(20_160, None)):
        assert torch.equal(flat[gap], before[gap])


def test_sgd_keeps_decay_out_of_the_momentum_and_unscales_once(target):
    param = nn.Parameter(torch.tensor([1.0], device=target.device))
    optimizer = FusedSGD([param], lr=0.5, momentum=0.5, weight_decay=0.25, wd_after_momentum=True)
    param.grad, optimizer.most_recent_scale = torch.full_like(param, 4), 4.0
    optimizer.step()
    assert (param.item(), optimizer.state[param]["momentum_buffer"].item()) == (1 - 0.5 * (1 + 0.25), 1)
    optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].item() == 4.5


def test_lamb_moves_a_zero_parameter_and_keeps_the_gradients(target):
    params = [
        nn.Parameter(torch.zeros(5, device=target.device)),
        nn.Parameter(torch.ones(3, device=target.device)),
    ]

    def in_two_groups(optimizer):
        return lambda params: optimizer([{"params": params[:1]}, {"params": params[1:], "lr": 0.5}], eps=0.1)

    assert_follows(in_two_groups(FusedLAMB), in_two_groups(ReferenceLAMB), params, 2)
    grads = [param.grad for param in params]
    give_gradients(params, 1)
    assert_same_bits(grads, [param.grad for param in params])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_saving_and_resuming_changes_no_bit(target, name):
    params = awkward_parameters(target.device)
    optimizer = OPTIMIZERS[name](params)
    train(optimizer, params, range(2))
    file = io.BytesIO()
    torch.save(([param.detach() for param in params], optimizer.state_dict()), file)
    file.seek(0)
    weights, state = torch.load(file, map_location="cpu", weights_only=True)

    resumed_params = awkward_parameters(target.device)
    resumed = OPTIMIZERS[name](resumed_params)
    for param, weight in zip(resumed_params, weights, strict=True):
        param.data.copy_(weight)
    resumed.load_state_dict(state)
    train(optimizer, params, [2, 3])
    train(resumed, resumed_params, [2, 3])
    assert_same_bits(everything(resumed), everything(optimizer))


@pytest.mark.parametrize("name", [*OPTIMIZERS, "master-only"])
def test_an_overflowed_step_changes_nothing(target, name):
    """Nor does scaling by a power of two, whether the scaler unscales or the optimizer does."""
    make = OPTIMIZERS.get(name, partial(FusedAdam, master_weights=True))

    def build():
        # GradScaler itself unscales no float16, and on an NPU no empty or channels-last gradient.
        params = [param for param in awkward_parameters(target.device) if param.numel()]
        return params if "master" in name else params[:2]

    params, plain_params = build(), build()
    optimizer, plain = make(params), make(plain_params)
    scaler = torch.amp.GradScaler(target.device.type, init_scale=16.0)
    for step, overflows in enumerate([True, False, True, False]):
        before = everything(optimizer)
        scaler.scale(torch.ones((), device=target.device))
        give_gradients(params, step, scaler.get_scale())
        if overflows:
            params[0].grad[3, 4] = float("inf")
        if step == 3 and "master" not in name:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if overflows:
            assert_same_bits(everything(optimizer)["params"], before["params"])
            if step > 0:
                assert_same_bits(everything(optimizer), before)
        else:
            train(plain, plain_params, [step])
            assert_same_bits([p.grad for p in params], [p.grad for p in plain_params])
    assert scaler.get_scale() == 4
    actual, expected = everything(optimizer), everything(plain)
    assert_same_bits(actual["params"], expected["params"])
    assert_same_bits(actual["steps"], expected["steps"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_autograd_sees_the_step(target, name):
    param = nn.Parameter(torch.ones(3, device=target.device, dtype=torch.bfloat16))
    loss = param.square().sum()
    train(OPTIMIZERS[name]([param]), [param], [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_nan_spreads_as_in_torch(target, name):
    results = []
    for make, device in zip(LONG_RUNS[name], (target.device, "cpu"), strict=True):
        param = nn.Parameter(torch.ones(4, device=device))
        param.grad = torch.tensor([float("nan"), float("inf"), 0, 1], device=device)
        make([param]).step()
        results.append(param.detach().cpu())
    torch.testing.assert_close(*results, equal_nan=True)
