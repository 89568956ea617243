"""`apex.amp` against the same training written with plain PyTorch."""

import copy
import inspect
import io
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

from apex import amp
from apex.fused_dense import FusedDense
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD

LEVELS = ["O0", "O1", "O2", "O3"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def uninitialized(monkeypatch):
    monkeypatch.setattr(amp.frontend, "_scalers", None)


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        FusedDense(8, 16), nn.BatchNorm1d(16), nn.Tanh(), FusedLayerNorm(16), nn.Linear(16, 4)
    )


def batch(seed):
    input = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed))
    return input, input[:, :4].sin()


def loss_of(model, seed):
    input, target = batch(seed)
    return F.mse_loss(model(input), target)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def set_up(level, model=None, make_optimizer=sgd, **options):
    model = network() if model is None else model
    options = {"max_loss_scale": 1024.0, "verbosity": 0} | options
    return amp.initialize(model, make_optimizer(model), opt_level=level, **options)


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(loss_of(model, step), optimizer)
        optimizer.step()


def gradients(optimizer):
    return [parameter.grad.float() for parameter in amp.master_params(optimizer)]


def plain_gradients(*seeds):
    model = network()
    return list(torch.autograd.grad(sum(loss_of(model, seed) for seed in seeds), list(model.parameters())))


def assert_near(actual, expected):
    """To the precision of float16."""
    torch.testing.assert_close(actual, expected, rtol=5e-3, atol=5e-3)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def scale(loss_id=0):
    return amp.state_dict()[f"loss_scaler{loss_id}"]["loss_scale"]


@pytest.mark.parametrize("level", LEVELS)
def test_training_follows_float32(level):
    plain, optimizer = (model := network()), sgd(model)
    for step in range(20):
        optimizer.zero_grad()
        loss_of(plain, step).backward()
        optimizer.step()
    model, optimizer = set_up(level)
    train(model, optimizer, range(20))
    (assert_equal if level == "O0" else assert_near)(model.state_dict(), plain.state_dict())
    assert loss_of(model, 99) < 0.3 * loss_of(network(), 99)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("fused", [FusedAdam, FusedLAMB, FusedSGD])
def test_the_fused_optimizers_train_and_resume(fused, level):
    def make_optimizer(model):
        return fused(
            model.parameters(), lr=0.01, **({"momentum": 0.9} if fused is FusedSGD else {"eps": 1e-2})
        )

    plain, optimizer = set_up("O0", make_optimizer=make_optimizer)
    train(plain, optimizer, range(6))
    model, optimizer = set_up(level, make_optimizer=make_optimizer)
    train(model, optimizer, range(3))
    resumed, resumed_optimizer = set_up(level, network(seed=1), make_optimizer)
    resumed.load_state_dict(model.state_dict())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, range(3, 6))
    train(resumed, resumed_optimizer, range(3, 6))
    assert_near(model.state_dict(), plain.state_dict())
    assert_equal(list(amp.master_params(resumed_optimizer)), list(amp.master_params(optimizer)))


def test_dtypes_at_each_level():
    def describe(level, **options):
        model, optimizer = set_up(level, **options)
        seen = []
        model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
        seen += [model(batch(0)[0]), model[0].weight, model[1].weight, next(amp.master_params(optimizer))]
        names = "activation", "output", "weight", "batchnorm", "master"
        dtypes = (f"{name} {str(tensor.dtype)[6:]}" for name, tensor in zip(names, seen, strict=True))
        return f"{level} {options or ''}: {', '.join(dtypes)}, scale {scale():g}\n"

    lines = [describe(level) for level in LEVELS]
    lines += [
        describe("O1", patch_torch_functions=False, loss_scale="128"),
        describe("O2", cast_model_type=torch.bfloat16, loss_scale=1),
        describe("O2", master_weights=False, cast_model_outputs=torch.float16),
        describe("O3", keep_batchnorm_fp32="True"),
    ]
    assert_expected_inline(
        "".join(lines),
        """\
O0 : activation float32, output float32, weight float32, batchnorm float32, master float32, scale 1
O1 : activation float16, output float32, weight float32, batchnorm float32, master float32, scale 1024
O2 : activation float16, output float32, weight float16, batchnorm float32, master float32, scale 1024
O3 : activation float16, output float32, weight float16, batchnorm float16, master float16, scale 1
O1 {'patch_torch_functions': False, 'loss_scale': '128'}: activation float32, output float32, weight float32, batchnorm float32, master float32, scale 128
O2 {'cast_model_type': torch.bfloat16, 'loss_scale': 1}: activation bfloat16, output float32, weight bfloat16, batchnorm float32, master float32, scale 1
O2 {'master_weights': False, 'cast_model_outputs': torch.float16}: activation float16, output float16, weight float16, batchnorm float32, master float16, scale 1024
O3 {'keep_batchnorm_fp32': 'True'}: activation float16, output float32, weight float16, batchnorm float32, master float16, scale 1
""",
    )


def test_o1_is_autocast_with_a_grad_scaler():
    plain, optimizer = (model := network()), sgd(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(5):
        optimizer.zero_grad()
        input, target = batch(step)
        with torch.autocast("cpu", torch.float16):
            output = plain(input)
        scaler.scale(F.mse_loss(output.float(), target)).backward()
        scaler.step(optimizer)
        scaler.update()
    model, optimizer = set_up("O1")
    train(model, optimizer, range(5))
    assert_equal(model.state_dict(), plain.state_dict())


def one_weight(level, lr=1.0, **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return set_up(level, model, lambda model: torch.optim.SGD(model.parameters(), lr), **options)


@pytest.mark.parametrize(("level", "expected"), [("O2", 0.99), ("O3", 1.0)])
def test_master_weights_collect_updates_too_small_for_float16(level, expected):
    model, optimizer = one_weight(level, lr=1e-4)
    for _ in range(100):
        optimizer.zero_grad()
        backward(model(torch.ones(1)).sum(), optimizer)
        optimizer.step()
    assert model.weight.item() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_scaling_saves_a_gradient_too_small_for_float16(level):
    model, optimizer = one_weight(level, max_loss_scale=2.0**24)
    backward(model(torch.ones(1)).sum() * 2**-30, optimizer)
    assert gradients(optimizer)[0].item() == 2**-30


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("level", LEVELS)
def test_accumulation(level, delay):
    model, optimizer = set_up(level, loss_scale=128)
    for seed in range(3):
        backward(loss_of(model, seed), optimizer, delay_unscale=delay and seed < 2)
    assert_near(gradients(optimizer), plain_gradients(0, 1, 2))


def test_masters_accumulate_in_float32_across_a_pass_that_misses_them():
    model, optimizer = one_weight("O2")
    for loss in (model(torch.ones(1)), torch.ones(1, requires_grad=True), model(torch.ones(1)) * 2**-14):
        backward(loss.sum(), optimizer)
    assert gradients(optimizer)[0].item() == 1 + 2**-14


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_step_finishes_a_delayed_unscale(level):
    model, optimizer = one_weight(level, lr=0.25)
    backward(model(torch.ones(1)).sum(), optimizer, delay_unscale=True)
    optimizer.step()
    assert model.weight.item() == 0.75


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_either_zero_grad_clears_the_gradients(level, owner, stepped):
    model, optimizer = set_up(level, make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.0))
    backward(loss_of(model, 0), optimizer)
    if stepped:
        optimizer.step()
    {"model": model, "optimizer": optimizer}[owner].zero_grad(set_to_none=not stepped)
    backward(loss_of(model, 1), optimizer)
    assert_near(gradients(optimizer), plain_gradients(1))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_skips_one_step_and_halves_the_scale_once(level, capsys):
    model, optimizer = set_up(
        level, make_optimizer=lambda model: torch.optim.Adam(model.parameters()), verbosity=1
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    before = copy.deepcopy((list(model.parameters()), optimizer.state_dict()))
    backward(loss_of(model, 0) * 1e6, optimizer)
    backward(loss_of(model, 1), optimizer)
    optimizer.step()
    scheduler.step()
    assert_equal((list(model.parameters()), optimizer.state_dict()), before)
    assert (
        capsys.readouterr().out
        == "Gradient overflow: skipping the step, and lowering the loss scale to 512\n"
    )
    train(model, optimizer, [2])
    assert scale() == 512 and not torch.equal(model[0].weight, before[0][0])


def test_the_scale_stays_within_its_limits():
    model, optimizer = one_weight("O1", lr=0.0, min_loss_scale=300.0, max_loss_scale=1000.0)

    def scale_after(factor, unskipped=0):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": scale(), "unskipped": unskipped}})
        optimizer.zero_grad()
        backward(model(torch.ones(1)).sum() * factor, optimizer)
        optimizer.step()
        return scale()

    assert [scale_after(torch.nan), scale_after(torch.inf)] == [500, 300]
    assert [scale_after(1, 1998), scale_after(1, 1999), scale_after(1, 1999)] == [300, 600, 1000]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_two_losses_over_optimizers_that_share_a_parameter(level):
    model = nn.Linear(1, 1)
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    optimizers = [torch.optim.SGD([model.weight], 0.125), torch.optim.SGD(model.parameters(), 0.125)]
    amp.initialize([model], optimizers, opt_level=level, num_losses=2)
    amp.load_state_dict({f"loss_scaler{i}": {"loss_scale": 4.0 ** (i + 1), "unskipped": 0} for i in range(2)})
    backward(model(torch.ones(1)).sum(), optimizers, loss_id=0, delay_unscale=True)
    backward(model(torch.ones(1)).sum() * 2, optimizers, loss_id=1)
    for optimizer in optimizers:
        optimizer.step()
    assert (model.weight.item(), model.bias.item()) == (1 - 6 / 8, 1 - 3 / 8)


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
@pytest.mark.parametrize("level", LEVELS)
def test_resuming_changes_no_bit(level, order):
    model, optimizer = set_up(level)
    train(model, optimizer, range(3))
    torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], file := io.BytesIO())
    train(model, optimizer, range(3, 6))
    expected = model.state_dict(), list(amp.master_params(optimizer)), amp.state_dict()

    model, optimizer = set_up(level, network(seed=1))
    train(model, optimizer, [9])
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.float16 not in {tensor.dtype for tensor in states[0].values()}
    for owner, state in list(zip((model, optimizer, amp), states, strict=True))[::order]:
        owner.load_state_dict(state)
    train(model, optimizer, range(3, 6))
    assert_equal((model.state_dict(), list(amp.master_params(optimizer)), amp.state_dict()), expected)


def test_masters_follow_what_is_written_to_the_model():
    model, optimizer = one_weight("O2", lr=0.25)
    model.weight.data.fill_(3)  # before the first step, as a broadcast does

    def weight_after_a_step():
        optimizer.zero_grad()
        backward(model(torch.ones(1)).sum(), optimizer)
        optimizer.step()
        return model.weight.item()

    assert weight_after_a_step() == 2.75
    model.load_state_dict({"weight": torch.full((1, 1), 5.0)})
    assert weight_after_a_step() == 4.75
    next(amp.master_params(optimizer)).data.fill_(7)
    assert weight_after_a_step() == 6.75


def test_a_layer_added_or_unfrozen_later_gets_a_master():
    model = network()
    model[3].requires_grad_(False)
    model, optimizer = set_up("O2", model, lambda model: sgd(model[:4]))
    train(model, optimizer, [0])
    model[3].requires_grad_(True)
    optimizer.add_param_group({"params": model[4].parameters()})
    before = copy.deepcopy(model)
    train(model, optimizer, [1])
    assert {master.dtype for master in amp.master_params(optimizer)} == {torch.float32}
    assert not any(torch.equal(model[i].weight, before[i].weight) for i in (3, 4))


@pytest.mark.parametrize("level", LEVELS)
def test_sparse_gradients_and_state_made_before_initialize(level):
    def adagrad(model):
        return torch.optim.Adagrad(model.parameters(), 0.5, initial_accumulator_value=12.0)

    embedding = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=level != "O3")
    model, optimizer = set_up(level, embedding, adagrad, loss_scale=8)
    backward(model(torch.tensor([1, 1])).sum(), optimizer)
    with torch.sparse.check_sparse_tensor_invariants():
        optimizer.step()
    assert model.weight.flatten().tolist() == [1, 0.75, 1]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model._replicate_for_data_parallel(),
    ],
    ids=["deepcopy", "pickle", "DataParallel"],
)
def test_a_copy_of_the_model_runs_on_its_own_weights(level, duplicate):
    twin = duplicate(one_weight(level)[0])
    twin.bias = None
    twin.weight = nn.Parameter(torch.full((1, 1), 3.0, dtype=torch.float16 if level == "O2" else None))
    assert_equal(twin(torch.tensor([1 + 2**-14])), torch.tensor([3.0]))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_model_compiles(level):
    model, _ = set_up(level)
    assert_equal(torch.compile(model, backend="eager", fullgraph=True)(batch(0)[0]), model(batch(0)[0]))


def test_nested_inputs_and_outputs_are_cast_and_the_signature_stays():
    class Model(nn.Module):
        def forward(self, pair, *, extra):
            return {"dtypes": [x.dtype for x in (*pair, extra["key"])], "first": (pair[0],)}

    model = amp.initialize(Model(), opt_level="O2")
    output = model((torch.ones(1), torch.arange(2)), extra={"key": torch.ones(1)})
    assert output["dtypes"] == [torch.float16, torch.int64, torch.float16]
    assert output["first"][0].dtype == torch.float32
    assert str(inspect.signature(model.forward)) == "(pair, *, extra)"


def test_disabled_changes_nothing():
    model, optimizer = set_up("O2", enabled=False)
    loss = loss_of(model, 0)
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled is loss
    assert "forward" not in vars(model) and model[0].weight.dtype == torch.float32 and amp.state_dict() == {}


def test_function_decorators():
    def dtypes(first, second):
        return first.dtype, second.dtype, (first @ first).dtype

    half, single = torch.float16, torch.float32
    holder = types.SimpleNamespace(half=dtypes, float=dtypes, promote=dtypes)
    for name in vars(holder):
        getattr(amp, f"register_{name}_function")(holder, name)
    x = torch.ones(1, 1)
    assert holder.half(x, x) == (single,) * 3
    with torch.autocast("cpu", half):
        assert holder.half(x, second=x) == holder.promote(x.half(), x.half()) == (half,) * 3
        assert holder.float(x.half(), x.half()) == holder.promote(x.half(), x) == (single,) * 3
        with amp.disable_casts():
            assert holder.half(x, x) == dtypes(x, x) == (single,) * 3
        assert dtypes(x, x)[2] == half


def test_errors():
    def error(call):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            call()
        return f"{caught.value}\n"

    def step_without_scale_loss():
        loss_of(model, 0).backward()
        optimizer.step()

    errors = [error(lambda: backward(torch.ones(()), sgd(network())))]
    model, optimizer = set_up("O2")
    errors += map(
        error,
        [
            lambda: set_up("02"),
            lambda: set_up("O1", master_weights=True),
            lambda: set_up("O1", cast_model_type=torch.float16),
            lambda: set_up("O2", patch_torch_functions=True),
            lambda: set_up("O2", keep_batchnorm_fp32="yes"),
            lambda: set_up("O2", cast_model_type=torch.int8),
            lambda: set_up("O2", loss_scale=0),
            lambda: set_up("O2", num_losses=0),
            lambda: set_up("O2", combine_grad=True),
            lambda: set_up("O1", network().half()),
            lambda: set_up("O1", nn.DataParallel(network())),
            lambda: amp.initialize(network(), [optimizer]),
            lambda: amp.initialize(network(), "adam"),
            lambda: backward(loss_of(model, 0), sgd(model)),
            lambda: backward(loss_of(model, 0), optimizer, loss_id=1),
            lambda: backward(loss_of(model, 0), optimizer, delay_overflow_check=True),
            lambda: optimizer.step(lambda: None),
            step_without_scale_loss,
            lambda: amp.load_state_dict({"scale": 2.0}),
        ],
    )
    assert_expected_inline(
        "".join(errors),
        """\
amp.initialize has not been called
opt_level is '02', but must be the letter O and a digit from 0 to 3
master_weights is True, but must be None for O1, whose weights are float32
cast_model_type is torch.float16, but O1 keeps the model in float32
patch_torch_functions is for O1, but opt_level is O2
keep_batchnorm_fp32 is 'yes', but must be True or False
cast_model_type is torch.int8, but must be float16, bfloat16 or float32
loss_scale is 0.0, but must be positive or 'dynamic'
num_losses is 0, but must be at least 1
initialize() got an unexpected keyword argument 'combine_grad'
0.weight is float16, but amp.initialize takes a float32 model and casts it itself
the model is a DataParallel, but must be wrapped after amp.initialize
an optimizer may go through amp.initialize only once
optimizers holds a str, but must be one Optimizer or a list
each optimizer must have gone through amp.initialize
loss_id is 1, but amp.initialize was given num_losses=1
delay_overflow_check is not supported: no later check would catch an overflow
amp cannot take a closure with master weights or a dynamic loss scale
the master weights have no gradients: call backward inside amp.scale_loss
state_dict has the keys ['scale'], but must come from amp.state_dict
""",
    )
