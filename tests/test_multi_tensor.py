"""`amp_C`, gradient clipping and the list ops behind them."""

import math
import random

import amp_C
import pytest
import torch
from optimizer_cases import OPTIMIZERS, ReferenceLAMB, assert_same_bits, awkward_parameters, give_gradients
from torch import nn

from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier as apply

DTYPES = torch.float32, torch.bfloat16, torch.float16
INF, NAN = float("inf"), float("nan")


def flag(device="cpu", value=0):
    return torch.tensor([value], dtype=torch.int32, device=device)


def in_some_layout(values, rng):
    """The same values: contiguous, transposed, with gaps, or at an odd address."""
    layout = rng.randrange(4)
    if layout == 1:
        return values.t().contiguous().t()
    if layout == 2:
        return values.new_zeros((*values.shape, 2))[..., 0].copy_(values)
    if layout == 3:
        return values.new_zeros(values.numel() + 1)[1:].view(values.shape).copy_(values)
    return values


def random_list(seed, device):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [rng.choice([(), (0,), (rng.randrange(200),), (rng.randrange(9), 33)]) for _ in range(7)]
    dtypes = DTYPES if seed % 2 else [DTYPES[seed % 3]]
    tensors = [torch.randn(shape, generator=generator).to(device, rng.choice(dtypes)) for shape in shapes]
    return [in_some_layout(tensor, rng) for tensor in tensors], rng


def norms_of(tensors):
    return torch.stack([tensor.cpu().double().norm() for tensor in tensors])


def assert_close(actual, expected):
    """`expected` is float64; allow one rounding to `actual`'s dtype beside float32 arithmetic."""
    info = torch.finfo(actual.dtype)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=info.eps / 2 + 1e-6, atol=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_l2norm_of_random_lists(target, seed):
    tensors, _ = random_list(seed, target.device)
    total, each = apply(amp_C.multi_tensor_l2norm, overflow := flag(target.device), [tensors], True)
    assert total.dtype == each.dtype == torch.float32 and not overflow
    assert_close(each, norms_of(tensors))
    assert_close(total, norms_of(tensors).norm().view(1))


@pytest.mark.parametrize("seed", range(6))
def test_scale_of_random_lists(target, seed):
    inputs, rng = random_list(seed, target.device)
    expected = [tensor.cpu().double() * 0.3 for tensor in inputs]
    outputs = [in_some_layout(torch.zeros_like(t, dtype=rng.choice(DTYPES)), rng) for t in inputs]
    overflow, factor = flag(target.device), torch.tensor([0.3], device=target.device)
    apply(amp_C.multi_tensor_scale, overflow, [inputs, outputs], 0.3)
    apply(amp_C.multi_tensor_scale, overflow, [inputs, inputs], factor)
    for actual, wanted in zip(inputs + outputs, expected * 2, strict=True):
        assert_close(actual, wanted)
    assert not overflow


@pytest.mark.parametrize("dtype", DTYPES)
def test_l2norm_of_a_long_tensor_neither_overflows_nor_drifts(target, dtype):
    tensors = [torch.full((size,), 300.1, dtype=dtype, device=target.device) for size in (5, 150_001, 3)]
    total, none = apply(amp_C.multi_tensor_l2norm, flag(target.device), [tensors], False)
    assert_close(total, norms_of(tensors).norm().view(1))
    assert none.shape == (0,)


def test_hundreds_of_tensors(target):
    count = 40 if target.name == "triton" else 600  # the interpreter takes milliseconds for each
    tensors = list(torch.arange(1.0, count + 1).to(target.device).split(1))
    apply(amp_C.multi_tensor_scale, flag(target.device), [tensors, tensors], 2)
    each = apply(amp_C.multi_tensor_l2norm, flag(target.device), [tensors], True)[1]
    assert each.tolist() == list(range(2, 2 * count + 1, 2))


@pytest.mark.parametrize(("dtype", "value"), list(zip(DTYPES, (NAN, INF, -INF), strict=True)))
def test_the_flag_is_set_by_one_bad_element_and_never_cleared(target, dtype, value):
    good, bad = (torch.ones(131, dtype=dtype, device=target.device) for _ in range(2))
    bad[-1] = value
    for call in (
        lambda flag, tensors: apply(amp_C.multi_tensor_l2norm, flag, [tensors], False),
        lambda flag, tensors: apply(amp_C.multi_tensor_scale, flag, [tensors, tensors], 1.0),
    ):
        overflow = flag(target.device).view(1, 1)  # as fairseq's
        call(overflow, [good, bad])
        assert overflow.item() == 1
        call(overflow, [good])
        assert overflow.item() == 1


def test_scale_computes_in_float32_and_flags_only_its_input(target):
    big, small = (torch.tensor([x], device=target.device) for x in (2.0**20, 2.0**-20))
    half, overflow = torch.zeros(1, dtype=torch.float16, device=target.device), flag(target.device)
    apply(amp_C.multi_tensor_scale, overflow, [[big], [half]], 2.0**-10)
    assert half.item() == 2**10
    apply(amp_C.multi_tensor_scale, overflow, [[half], [half]], 2.0**-30)
    assert half.item() == small.item()
    apply(amp_C.multi_tensor_scale, overflow, [[big], [half]], 1.0)
    assert half.item() == INF and not overflow


def test_expanded_lazy_and_flat_inputs(target):
    ones = torch.ones(6, device=target.device)
    inputs = [ones[:1].expand(2, 3), torch._neg_view(ones.view(2, 3)), ones]
    outputs = [torch.empty(2, 3, device=target.device) for _ in inputs]
    apply(amp_C.multi_tensor_scale, flag(target.device), [inputs, outputs], 2.0)
    assert [output.sum().item() for output in outputs] == [12, -12, 12]


def test_a_zero_tensor_that_has_no_memory():
    tensors = [torch.ones(4), torch._efficientzerotensor(5)]
    assert apply(amp_C.multi_tensor_l2norm, flag(), [tensors], True)[1].tolist() == [2, 0]


def test_empty_lists():
    total, each = apply(amp_C.multi_tensor_l2norm, flag(), [[]], True)
    assert (total.tolist(), each.tolist()) == ([0], [])
    assert apply(amp_C.multi_tensor_scale, flag(), [[], []], 1.0) is None


def step_lists(device, *dtypes):
    """A gradient, a parameter, and zeros for the rest."""
    torch.manual_seed(0)
    values = [torch.randn(45).half(), torch.randn(45).half(), *[torch.zeros(45)] * (len(dtypes) - 2)]
    twin = nn.Parameter(values[1].double())
    twin.grad = values[0].double()
    return [[value.to(device, dtype, copy=True)] for value, dtype in zip(values, dtypes, strict=True)], twin


def test_adam_takes_gradients_of_another_dtype_and_ignores_the_flag(target):
    lists, twin = step_lists(target.device, torch.float16, *[torch.float32] * 3)
    apply(amp_C.multi_tensor_adam, flag(target.device, 1), lists, 0.1, 0.8, 0.9, 0.01, 1, 0, 1, 0.2)
    torch.optim.Adam([twin], 0.1, (0.8, 0.9), 0.01, 0.2).step()
    assert_close(lists[1][0], twin.data)


def test_capturable_adam_unscales_steps_the_master_and_obeys_the_flag(target):
    lists, twin = step_lists(target.device, torch.float16, torch.float16, *[torch.float32] * 3)
    lists[4][0].copy_(lists[1][0])
    lists[0][0] *= 4
    lr, inv_scale = (torch.tensor(x, device=target.device) for x in (0.125, 0.25))
    arguments = lists, lr, 0.8, 0.9, 0.01, flag(target.device, 1), 1, 1, 0.2, inv_scale
    before = [[tensors[0].clone()] for tensors in lists]
    apply(amp_C.multi_tensor_adam_capturable_master, flag(target.device, 1), *arguments)
    assert_same_bits(lists, before)
    apply(amp_C.multi_tensor_adam_capturable_master, flag(target.device), *arguments)
    torch.optim.AdamW([twin], 0.125, (0.8, 0.9), 0.01, 0.2).step()
    for position, expected in ((0, twin.grad), (1, twin.data), (4, twin.data)):
        assert_close(lists[position][0], expected)


def test_sgd_writes_a_copy_and_obeys_the_flag(target):
    lists, twin = step_lists(target.device, torch.float16, torch.float32, torch.float32, torch.float16)
    lists[2][0].fill_(NAN)  # a first run does not read it
    arguments = lists, 0.2, 0.9, 0.0, 0.1, True, True, False, 0.5
    before = [[tensors[0].clone()] for tensors in lists]
    apply(amp_C.multi_tensor_sgd, flag(target.device, 1), *arguments)
    assert_same_bits(lists, before)
    apply(amp_C.multi_tensor_sgd, flag(target.device), *arguments)
    twin.grad *= 0.5
    torch.optim.SGD([twin], 0.1, 0.9, weight_decay=0.2, nesterov=True).step()
    assert_close(lists[1][0], twin.data)
    assert_close(lists[3][0], twin.data)


def test_lamb_with_16_bit_moments_and_a_list_of_two_dtypes(target):
    lists, twin = step_lists(target.device, *[torch.float32] * 4)
    narrow, _ = step_lists(target.device, *[torch.bfloat16] * 4)
    lists = [[*half, *full, 3 * half[0]] for full, half in zip(lists, narrow, strict=True)]
    norm = torch.tensor([8.0], device=target.device)
    apply(
        amp_C.multi_tensor_lamb, flag(target.device), lists, 0.1, 0.9, 0.999, 0.1, 1, 1, 0.01, 1, 1, norm, 2
    )
    twin.grad /= 4
    ReferenceLAMB([twin], lr=0.1, eps=0.1, max_grad_norm=None).step()
    assert_close(lists[1][1], twin.data)
    torch.testing.assert_close(lists[1][0].cpu().double(), twin.data, rtol=2**-7, atol=2**-8)


@pytest.mark.parametrize("max_norm", [1, 1000])
def test_clipping_follows_torch(target, max_norm):
    params = awkward_parameters(target.device)
    give_gradients(params, 0)
    grads = [param.grad for param in params if param.grad is not None]
    twins = [nn.Parameter(grad.cpu().double()) for grad in grads]
    for twin in twins:
        twin.grad = twin.detach()
    norm = clip_grad_norm_(iter(params), max_norm)
    assert norm.dtype == torch.float32
    assert_close(norm, torch.nn.utils.clip_grad_norm_(twins, max_norm))
    for grad, twin in zip(grads, twins, strict=True):
        assert_close(grad, twin.grad)


def test_clipping_by_a_nan_norm(target):
    param = nn.Parameter(torch.ones(2, device=target.device))
    param.grad = torch.tensor([1, NAN], device=target.device)
    with pytest.raises(RuntimeError, match=r"the norm of the gradients is non-finite \(nan\)"):
        clip_grad_norm_(param, 1, error_if_nonfinite=True)
    assert param.grad[0] == 1
    assert clip_grad_norm_(param, 1).isnan() and param.grad.isnan().all()


def test_clipping_by_other_norms_and_of_nothing():
    param = nn.Parameter(torch.ones(2))
    assert clip_grad_norm_([param], 1) == 0
    param.grad = torch.tensor([3.0, -4.0])
    assert clip_grad_norm_(iter([param]), 2, norm_type="inf") == 4
    torch.testing.assert_close(param.grad, torch.tensor([1.5, -2]))


@pytest.mark.skipif(torch.__version__ < "2.5", reason="torch.compile takes no op that writes to a list")
def test_clipping_and_amp_c_compile_whole():
    def clip(params, overflow):
        grads = [param.grad for param in params]
        apply(amp_C.multi_tensor_scale, overflow, [grads, grads], 0.5)
        return clip_grad_norm_(params, 1.0), apply(amp_C.multi_tensor_l2norm, overflow, [grads], True)

    results = []
    for function in (clip, torch.compile(clip, backend="aot_eager", fullgraph=True, dynamic=True)):
        params = awkward_parameters()[:6]
        give_gradients(params, 0)
        results.append((function(params, flag()), [param.grad for param in params]))
    assert_same_bits(*results)


def op_arguments():
    def lists(count):
        return [[torch.rand(3, 2), torch.rand(5).bfloat16()] for _ in range(count)]

    one, options = torch.ones(1), (2, 0.9, 0.99, 1e-8, 0.1, True, True)
    return {
        "l2norm": lists(1),
        "scale": (*lists(2), flag(), one, 1.0),
        "adam": (*lists(6), one, flag(), one, flag(value=3), 1.0, *options),
        "sgd": (*lists(4), flag(), 1.0, 0.1, 0.9, 0.0, 0.1, True, False, False),
        "lamb_moments": (*lists(4), one, *options, True),
        "lamb_update": (*lists(3), torch.rand(2), 0.1, *options),
    }


@pytest.mark.parametrize("name", op_arguments())
def test_schemas_and_fakes_agree_with_the_kernels(name):
    op = getattr(torch.ops.apex, f"multi_tensor_{name}").default
    torch.library.opcheck(op, tuple(op_arguments()[name]), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_on_the_meta_device(name):
    param = nn.Parameter(torch.empty(3, 4, device="meta", dtype=torch.bfloat16))
    param.grad = torch.empty_like(param)
    (optimizer := OPTIMIZERS[name]([param])).step()
    assert all(state.is_meta and state.shape == (3, 4) for state in optimizer.state[param].values())


@pytest.mark.parametrize(
    "call", [torch.ops.apex.multi_tensor_scale, lambda *a: amp_C.multi_tensor_scale(0, a[2], a[:2], 2)]
)
@pytest.mark.parametrize(
    ("last", "overflow", "message"),
    [
        (None, flag(), "outputs has 1 tensors, but must have 2 like inputs"),
        (
            torch.ones(5),
            flag(),
            r"outputs\[1\] has shape \[5\], but must have shape \[2, 3\] like inputs\[1\]",
        ),
        (torch.ones(2, 3).t(), flag(), r"outputs\[1\] has shape \[3, 2\], but must have shape \[2, 3\]"),
        (
            torch.ones(2, 3).int(),
            flag(),
            r"outputs\[1\] has dtype torch.int32, but must be float16, bfloat16",
        ),
        (
            torch.ones(2, 3, device="meta"),
            flag(),
            r"outputs\[1\] is on meta, but must be on cpu like inputs\[0\]",
        ),
        (
            torch.ones(2, 3).to_sparse(),
            flag(),
            r"outputs\[1\] is a torch.sparse_coo tensor, but must be a dense",
        ),
        (
            torch.ones(3).expand(2, 3),
            flag(),
            r"outputs\[1\] is expanded or overlaps itself, but must own each element it has",
        ),
        (torch.ones(4).unfold(0, 3, 1), flag(), r"outputs\[1\] is expanded or overlaps itself"),
        (torch.ones(2, 3), torch.zeros(2), r"overflow has shape \[2\], but must have one element"),
    ],
)
def test_bad_lists_are_refused_before_any_write(call, last, overflow, message):
    outputs = [torch.zeros(4)] + ([] if last is None else [last])
    with pytest.raises(RuntimeError, match=message):
        call([torch.ones(4), torch.ones(2, 3)], outputs, overflow, None, 2.0)
    assert not outputs[0].any()


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse CSR)")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.t(), None),
        (lambda t: t.half(), None),
        (lambda t: t._neg_view(), None),
        (lambda t: t[:1].expand(3, 3), None),
        (lambda t: torch._efficientzerotensor(3, 3), None),
        (lambda t: t[:2], "has shape"),
        (lambda t: t.to("meta"), "is on meta"),
        (lambda t: t.to_sparse(), "sparse_coo"),
        (lambda t: t.to_sparse_csr(), "sparse_csr"),
        (lambda t: torch.nested.nested_tensor(list(t)), "nested"),
    ],
)
def test_a_list_is_not_mistaken_for_the_one_before(change, message):
    inputs, outputs = ([torch.arange(9.0).view(3, 3) for _ in range(3)] for _ in range(2))
    apply(amp_C.multi_tensor_scale, flag(), [inputs, outputs], 1.0)
    inputs[1] = change(inputs[1])
    if message:
        with pytest.raises(RuntimeError, match=message):
            apply(amp_C.multi_tensor_scale, flag(), [inputs, outputs], 2.0)
    else:
        apply(amp_C.multi_tensor_scale, flag(), [inputs, outputs], 2.0)
        assert outputs[1].tolist() == (torch.zeros(3, 3) + inputs[1] * 2).tolist()


def test_bad_numbers_are_refused():
    lists, _ = step_lists("cpu", *[torch.float32] * 4)
    with pytest.raises(RuntimeError, match="tensor_lists has 3 lists, but must have 4"):
        apply(amp_C.multi_tensor_adam, flag(), lists[:3], 0.1, 0.9, 0.9, 0.0, 1, 1, 1, 0.0)
    with pytest.raises(RuntimeError, match="step is 0, but must count from 1"):
        apply(amp_C.multi_tensor_adam, flag(), lists, 0.1, 0.9, 0.9, 0.0, 0, 1, 1, 0.0)
    with pytest.raises(RuntimeError, match=r"betas are \(0.9, 1.0\), but must be in \[0, 1\)"):
        apply(amp_C.multi_tensor_adam, flag(), lists, 0.1, 0.9, 1.0, 0.0, 1, 1, 1, 0.0)


@pytest.mark.slow
def test_more_elements_than_int32_counts(target):
    if target.name in ("portable", "triton"):
        pytest.skip("needs three times the memory, or hours")
    tensor = torch.ones(2**31 + 5, dtype=torch.bfloat16, device=target.device)
    tensor[-1] = 2**15
    apply(amp_C.multi_tensor_scale, flag(target.device), [[tensor], [tensor]], 2.0)
    total = apply(amp_C.multi_tensor_l2norm, flag(target.device), [[tensor]], False)[0]
    assert total.item() == pytest.approx(2 * math.sqrt(2**31 + 4 + 2**30), rel=1e-6)
    lists = [[tensor]] * 3  # its own gradient, to save memory; without momentum the third list is unused
    apply(amp_C.multi_tensor_sgd, flag(target.device), lists, 0.0, 0.0, 0.0, 0.25, False, False, False, 1.0)
    assert tensor[-7:].tolist() == [1.5] * 6 + [1.5 * 2**15]
    assert tensor[:-1].min() == tensor[:-1].max() == 1.5
