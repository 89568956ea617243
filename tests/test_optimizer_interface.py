"""The optimizers' signatures, checkpoints, refusals and use of memory, on the default back end."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from optimizer_cases import (
    OPTIMIZERS,
    assert_follows,
    assert_same_bits,
    awkward_parameters,
    everything,
    give_gradients,
    train,
)
from torch import nn

import apex
from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD

STORED = Path(__file__).parent / "stored"


def test_signatures():
    def bare(cls):
        parameters = inspect.signature(cls).parameters.values()
        return f"{cls.__name__}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}\n"

    assert_expected_inline(
        "".join(bare(getattr(apex.optimizers, name)) for name in apex.optimizers.__all__),
        """\
FusedAdam(params, lr=0.001, bias_correction=True, betas=(0.9, 0.999), eps=1e-08, adam_w_mode=True, weight_decay=0.0, amsgrad=False, set_grad_none=True, capturable=False, master_weights=False)
FusedLAMB(params, lr=0.001, bias_correction=True, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.01, amsgrad=False, adam_w_mode=True, grad_averaging=True, set_grad_none=True, max_grad_norm=1.0, use_nvlamb=False)
FusedSGD(params, lr=<required parameter>, momentum=0, dampening=0, weight_decay=0, nesterov=False, wd_after_momentum=False, materialize_master_grads=True, set_grad_none=False)
""",
    )


def test_checkpoints_have_apexs_layout():
    lines = []
    for name, make in OPTIMIZERS.items():
        params = [nn.Parameter(torch.ones(2, dtype=torch.bfloat16))]
        train(optimizer := make(params), params, range(2))
        saved = optimizer.state_dict()
        lines.append(
            f"{saved['param_groups'][0]}\n  {name}: { ({k: v.dtype for k, v in saved['state'][0].items()}) }\n"
        )
    assert_expected_inline(
        "".join(lines),
        """\
{'lr': 0.01, 'bias_correction': True, 'betas': (0.9, 0.999), 'eps': 1e-08, 'weight_decay': 0.1, 'step': 2, 'params': [0]}
  adam: {'exp_avg': torch.float32, 'exp_avg_sq': torch.float32}
{'lr': tensor(0.0100), 'bias_correction': True, 'betas': (0.9, 0.999), 'eps': 1e-08, 'weight_decay': 0.0, 'step': tensor([2], dtype=torch.int32), 'params': [0]}
  adam-master: {'exp_avg': torch.float32, 'exp_avg_sq': torch.float32, 'master_param': torch.float32}
{'lr': 0.01, 'momentum': 0.9, 'dampening': 0.1, 'weight_decay': 0.1, 'nesterov': False, 'params': [0]}
  sgd: {'momentum_buffer': torch.float32}
{'lr': 0.01, 'bias_correction': True, 'betas': (0.9, 0.999), 'eps': 1e-06, 'weight_decay': 0.01, 'grad_averaging': True, 'max_grad_norm': 1.0, 'step': 2, 'params': [0]}
  lamb: {'exp_avg': torch.float32, 'exp_avg_sq': torch.float32}
""",
    )


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("saved_capturable", [False, True])
def test_a_checkpoint_in_apexs_layout_loads(capturable, saved_capturable):
    torch.manual_seed(0)
    moments = {"exp_avg": torch.randn(2, 3, 4, 5), "exp_avg_sq": torch.rand(2, 3, 4, 5)}
    lr, step = (torch.tensor(0.25), torch.tensor([7], dtype=torch.int)) if saved_capturable else (0.25, 7)
    group = {"lr": lr, "bias_correction": True, "betas": (0.8, 0.9), "eps": 1e-8, "weight_decay": 0.1}

    def ours(params):
        optimizer = FusedAdam(params, capturable=capturable, master_weights=True)
        groups = [{**group, "step": step, "params": [0]}]
        optimizer.load_state_dict({"state": {0: copy.deepcopy(moments)}, "param_groups": groups})
        assert isinstance(optimizer.param_groups[0]["step"], torch.Tensor if capturable else int)
        assert optimizer.state[params[0]]["exp_avg"].stride() == params[0].stride()
        return optimizer

    def reference(params):
        optimizer = torch.optim.AdamW(params, lr=0.25, betas=(0.8, 0.9), weight_decay=0.1)
        optimizer.state[params[0]] = {
            "step": torch.tensor(7.0),
            **{k: v.double() for k, v in moments.items()},
        }
        return optimizer

    param = torch.randn(2, 3, 4, 5).to(torch.float16, memory_format=torch.channels_last)
    assert_follows(ours, reference, [nn.Parameter(param)], 2)


@pytest.mark.parametrize(
    ("name", "states"), [("sgd", ["momentum_buffer"]), ("lamb", ["exp_avg", "exp_avg_sq"])]
)
def test_apexs_16_bit_state_is_widened(name, states):
    params = [nn.Parameter(torch.ones(3, dtype=torch.float16))]
    optimizer = OPTIMIZERS[name](params)
    state = {key: torch.full((3,), 0.5, dtype=torch.float16) for key in states}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: state}})
    assert_same_bits(optimizer.state[params[0]], {key: value.float() for key, value in state.items()})


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [(FusedAdam, torch.optim.AdamW, {}), (FusedSGD, torch.optim.SGD, {"momentum": 0.9})],
)
def test_a_run_of_torch_optim_continues(ours, theirs, options):
    params = [nn.Parameter(param.detach().float()) for param in awkward_parameters()]
    train(original := theirs(params, lr=0.1, **options), params, range(5))
    continued_params = copy.deepcopy(params)
    continued = ours(continued_params, lr=1.0)
    continued.load_state_dict(copy.deepcopy(original.state_dict()))
    train(original, params, range(5, 9))
    train(continued, continued_params, range(5, 9))
    torch.testing.assert_close(continued_params, params)


def test_a_checkpoint_with_an_option_that_we_lack_is_refused():
    params = awkward_parameters()
    with pytest.raises(ValueError, match="the checkpoint has amsgrad=True, which FusedAdam lacks"):
        FusedAdam(params).load_state_dict(torch.optim.Adam(params, amsgrad=True).state_dict())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stored_checkpoints_and_pickles_resume(name):
    """Version 0.1 saved these after steps 0 to 3, and the parameters after step 4. Never rewrite them."""
    stored = torch.load(STORED / "optimizers-0.1.pt", weights_only=False)[name]
    unpickled = stored["optimizer"]
    params = copy.deepcopy(unpickled.param_groups[0]["params"])
    loaded = OPTIMIZERS[name](params)
    loaded.load_state_dict(copy.deepcopy(stored["state_dict"]))
    for optimizer in (loaded, unpickled):
        params = optimizer.param_groups[0]["params"]
        for param, grad in zip(params, stored["next_grads"], strict=True):
            param.grad = grad
        optimizer.step()
        torch.testing.assert_close(params, stored["next_params"])


@pytest.mark.parametrize(
    "make",
    [
        lambda params: FusedAdam(params, adam_w_mode=False, weight_decay=0.5, master_weights=True),
        lambda params: FusedSGD(params, lr=0.1, momentum=0.5, weight_decay=0.5, wd_after_momentum=True),
        lambda params: FusedLAMB(params, weight_decay=0, use_nvlamb=True),
    ],
)
def test_a_pickle_keeps_the_options_that_are_not_in_the_groups(make):
    optimizer = make(awkward_parameters())
    twin = pickle.loads(pickle.dumps(optimizer))
    for each in (optimizer, twin):
        train(each, each.param_groups[0]["params"], range(2))
    assert_same_bits(everything(twin), everything(optimizer))


def test_load_hooks_see_the_whole_state():
    params = awkward_parameters()
    train(source := FusedAdam(params), params, [0])
    optimizer, seen = FusedAdam(params), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    optimizer.load_state_dict(source.state_dict())
    assert seen == [6, 6]


def test_master_weights_start_from_the_weights_of_the_first_step():
    param = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    optimizer = FusedAdam([param], lr=1e-4, master_weights=True)
    param.data.fill_(1)
    param.grad = torch.ones_like(param)
    optimizer.step()
    torch.testing.assert_close(optimizer.param_groups_master[0]["params"], [torch.full((3,), 0.9999)])

    without = FusedAdam([param])
    without.load_state_dict(optimizer.state_dict())
    assert "master_param" not in without.state[param]
    assert "master_param" in optimizer.state[param]


@pytest.mark.parametrize("capturable", [False, True])
def test_schedulers_empty_groups_and_late_groups(capturable):
    def run(make):
        params = [nn.Parameter(torch.ones(3)) for _ in range(3)]
        optimizer = make([{"params": params[:1]}, {"params": []}, {"params": params[1:2], "lr": 0.5}])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(optimizer, params, [step])
            scheduler.step()
        optimizer.add_param_group({"params": params[2:], "weight_decay": 0.5})
        train(optimizer, params, [3, 4])
        return params

    ours = run(lambda groups: FusedAdam(groups, lr=0.1, capturable=capturable))
    torch.testing.assert_close(ours, run(lambda groups: torch.optim.AdamW(groups, 0.1, weight_decay=0)))


def test_float64_keeps_its_precision():
    ours, theirs = ([nn.Parameter(torch.ones(5, dtype=torch.float64))] for _ in range(2))
    train(FusedAdam(ours, weight_decay=0.01), ours, range(3))
    train(torch.optim.AdamW(theirs), theirs, range(3))
    torch.testing.assert_close(ours, theirs, rtol=1e-14, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_closure_runs_with_gradients_and_a_step_compiles(name):
    def run(wrap):
        param = nn.Parameter(torch.ones(3))
        optimizer = OPTIMIZERS[name]([param])

        def closure():
            (loss := param.square().sum()).backward()
            return loss

        with torch.no_grad():
            assert optimizer.step(closure) == 3
        step = wrap(optimizer.step)
        step()
        step()
        return everything(optimizer)

    assert_same_bits(run(lambda step: torch.compile(step, backend="eager")), run(lambda step: step))


def test_zero_grad():
    def grad_after(optimizer, *args, **options):
        param = nn.Parameter(torch.ones(1))
        param.grad = torch.ones(1)
        optimizer([param], lr=1.0, **options).zero_grad(*args)
        return param.grad

    for optimizer in (FusedAdam, FusedSGD, FusedLAMB):
        assert grad_after(optimizer) is None
        assert grad_after(optimizer, False) == 0
    assert grad_after(FusedAdam, set_grad_none=False) == grad_after(FusedLAMB, set_grad_none=False) == 0


def test_a_subclass_can_call_the_kernel_as_fairseq_does():
    param = nn.Parameter(torch.ones(3))
    optimizer = FusedAdam([param])
    lists = [[torch.ones(3)], [param.data], [torch.zeros(3)], [torch.zeros(3)]]
    arguments = 0.5, 0.9, 0.999, 0, 1, optimizer.adam_w_mode, 1, 0
    multi_tensor_applier(optimizer.multi_tensor_adam, optimizer._dummy_overflow_buf, lists, *arguments)
    torch.testing.assert_close(param.data, torch.full((3,), 0.5))


@pytest.mark.parametrize(
    ("optimizer", "options", "error", "message"),
    [
        (FusedAdam, {"amsgrad": True}, RuntimeError, "FusedAdam does not support the AMSGrad variant"),
        (FusedLAMB, {"amsgrad": True}, RuntimeError, "FusedLAMB does not support the AMSGrad variant"),
        (FusedAdam, {"lr": -1}, ValueError, "lr is -1, but must be at least 0"),
        (FusedAdam, {"eps": float("nan")}, ValueError, "eps is nan, but must be at least 0"),
        (FusedLAMB, {"betas": (0.9, 1)}, ValueError, r"betas is \(0.9, 1\), but must be two numbers in"),
        (FusedSGD, {}, ValueError, "required optimization parameter lr"),
        (FusedSGD, {"lr": 1, "momentum": -1}, ValueError, "momentum is -1, but must be at least 0"),
        (FusedSGD, {"lr": 1, "nesterov": True}, ValueError, "nesterov needs a momentum and no dampening"),
    ],
)
def test_bad_options_are_refused(optimizer, options, error, message):
    with pytest.raises(error, match=message):
        optimizer(awkward_parameters(), **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (torch.ones(3).to_sparse(), "does not support sparse gradients"),
        (torch.ones(3, dtype=torch.complex64), "a parameter has dtype torch.complex64, but must be"),
    ],
)
def test_a_bad_gradient_in_the_last_group_is_refused_before_any_write(name, grad, message):
    params, bad = awkward_parameters(), nn.Parameter(torch.ones(3, dtype=grad.dtype))
    optimizer = OPTIMIZERS[name]([{"params": params}, {"params": [bad]}])
    give_gradients(params, 0)
    bad.grad = grad
    before = everything(optimizer)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


def clipped_step(name):
    """An optimizer over enough elements for several threads, and a call that clips and steps."""
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(size).bfloat16()) for size in (300_001, 5, 70_000)]
    params.append(nn.Parameter(torch.randn(16, 32, 9, 9).to(memory_format=torch.channels_last)))
    give_gradients(params, 0)
    optimizer = OPTIMIZERS[name](params)
    return optimizer, lambda: (clip_grad_norm_(params, 1.0), optimizer.step())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_cpu_kernels_allocate_nothing_of_a_parameters_size(name):
    _, step = clipped_step(name)
    step()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_cpu_kernels_give_the_same_bits_on_any_number_of_threads(name):
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            optimizer, step = clipped_step(name)
            step()
            results.append(everything(optimizer))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)
