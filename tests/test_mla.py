"""MLA preprocess on each back end, against tests/mla_reference.py."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mla_reference import PER_CALL, assert_tokens_close, problem, rows_of, split

from apex.mla import MlaPreprocess, mla_preprocess, read_cache

DTYPES = [torch.float16, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp16", "bf16"])
each_cache_mode = pytest.mark.parametrize("cache_mode", range(4), ids="cache{}".format)
each_quant_mode = pytest.mark.parametrize("quant_mode", range(4), ids="quant{}".format)


def run(case, target):
    return mla_preprocess(**case.on(target.device))


@each_cache_mode
@each_quant_mode
@each_dtype
def test_every_mode_matches_the_reference(target, cache_mode, quant_mode, dtype):
    tokens = 3 if target.name == "triton" else 67  # the interpreter is slow
    case = problem(cache_mode, quant_mode, dtype, tokens=tokens, nz_wuk=(cache_mode + quant_mode) % 2 == 1)
    arguments = case.on(target.device)
    outputs = mla_preprocess(**arguments)
    case.check(outputs)
    assert outputs[1] is arguments["kv_cache"] and outputs[3] is arguments["kv_cache_rope"]
    assert outputs[0].is_contiguous() and (cache_mode == 0 or outputs[2].is_contiguous())


@pytest.mark.parametrize(("quant_mode", "dtype"), [(0, torch.float16), (1, torch.bfloat16)])
def test_deepseeks_hidden_size(target, quant_mode, dtype):
    case = problem(1, quant_mode, dtype, tokens=3, hidden=7168)
    case.check(run(case, target))


def test_any_sizes(target):
    @given(
        modes=st.tuples(st.integers(0, 3), st.integers(0, 3), st.sampled_from(DTYPES)),
        tokens=st.integers(1, 40),
        heads=st.integers(1, 5),
        hidden=st.integers(33, 600),
        nz_wuk=st.booleans(),
        block_size=st.sampled_from([1, 7, 16, 128, 200]),
    )
    def check(modes, **sizes):
        case = problem(*modes, **sizes)
        case.check(run(case, target))

    check()


@each_quant_mode
@each_dtype
def test_a_token_does_not_depend_on_the_batch(target, quant_mode, dtype):
    """The kernels for few tokens and for many are different code."""
    counts = (1, 2) if target.name == "triton" else (1, 2, 3, 4, 5, 6, 7, 8, 13, 18)
    case = problem(1, quant_mode, dtype, tokens=sum(counts), nz_wuk=quant_mode % 2 == 1)
    arguments, queries, start = case.on(target.device), [], 0
    for count in counts:
        part = {
            name: arguments[name][start : start + count] for name in ("input", "cos", "sin", "slotmapping")
        }
        queries.append(mla_preprocess(**arguments | part)[::2])
        start += count
    q_nope, q_rope = map(torch.cat, zip(*queries, strict=True))
    case.check((q_nope, arguments["kv_cache"], q_rope, arguments["kv_cache_rope"]))


@pytest.mark.no_kernel
@pytest.mark.parametrize("tokens", [2, 9, 30, 100])
def test_many_heads_to_a_thread_and_many_threads_to_a_head(target, tokens):
    if target.name in ("portable", "triton", "npu"):
        pytest.skip("only our own kernels share out heads, and the interpreter is slow")
    threads = torch.get_num_threads()
    try:
        for heads, count in (43 if tokens == 2 else 18, 1), (1, 3):
            torch.set_num_threads(count)
            case = problem(1, 2, tokens=tokens, heads=heads)
            case.check(run(case, target))
    finally:
        torch.set_num_threads(threads)


def test_more_than_1024_tokens(target):
    case = problem(3, 2, tokens=1030, heads=1, hidden=64)
    case.check(run(case, target))


@each_cache_mode
@pytest.mark.no_kernel
def test_no_tokens(target, cache_mode):
    case = problem(cache_mode, tokens=0)
    case.check(run(case, target))


@each_cache_mode
def test_slot_minus_one_writes_nothing(target, cache_mode):
    case = problem(cache_mode).but(slotmapping=torch.full((5,), -1, dtype=torch.int32))
    case.check(run(case, target))


@each_cache_mode
def test_the_first_and_last_slots(target, cache_mode):
    case = problem(cache_mode).but(slotmapping=torch.tensor([255, -1, 0, 127, 128], dtype=torch.int32))
    case.check(run(case, target))


@pytest.mark.no_kernel
@pytest.mark.parametrize("slot", [256, -2, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("cache_mode", [0, 2])
def test_a_slot_outside_the_cache_raises_on_the_cpu_and_is_skipped_on_a_device(target, cache_mode, slot):
    case = problem(cache_mode).but(slotmapping=torch.tensor([3, 4, slot, 5, 6], dtype=torch.int32))
    arguments = case.on(target.device)
    if not arguments["input"].is_cpu:
        case.check(mla_preprocess(**arguments))
        return
    with pytest.raises(
        RuntimeError, match=rf"slotmapping\[2\] is {slot}, but must be -1 or a slot from 0 to 255"
    ):
        mla_preprocess(**arguments)
    assert torch.equal(arguments["kv_cache"], case.arguments["kv_cache"])


@pytest.mark.no_kernel
def test_the_last_token_wins_a_shared_slot(target):
    if target.name == "npu":
        pytest.skip("ATB writes tokens in no fixed order")
    case = problem(3, 1, tokens=67).but(slotmapping=torch.arange(67, dtype=torch.int32) % 2)
    outputs = run(case, target)
    for cache, rows in zip(outputs[1::2], case.expected[1::2], strict=True):
        assert_tokens_close(rows_of(cache, 3)[:2], rows[[66, 65]])


@each_quant_mode
@pytest.mark.parametrize("epsilon", [1e-6, 1e-5, 0.5])
def test_epsilon_is_honoured(target, quant_mode, epsilon):
    case = problem(1, quant_mode)
    case = case.but(input=case.arguments["input"] * (1e-3 if epsilon < 0.1 else 1), epsilon=epsilon)
    arguments = case.on(target.device)
    if epsilon == 1e-6:
        del arguments["epsilon"]
    case.check(mla_preprocess(**arguments))


@each_quant_mode
def test_a_token_of_zeros_gives_zeros(target, quant_mode):
    case = problem(0, quant_mode)
    names = "input", "beta0", "beta1", "bias0", "bias1", "quant_offset0", "quant_offset1"
    case = case.but(**{name: case.arguments[name] * 0 for name in names if case.arguments[name] is not None})
    assert not case.expected[0].any()
    case.check(run(case, target))


@pytest.mark.parametrize("quant_mode", range(3), ids="quant{}".format)
def test_extreme_codes_do_not_saturate_the_product(target, quant_mode):
    """Two products of 255 and -128 overflow the 16-bit sums of x86's `pmaddubsw`."""
    case = problem(1, quant_mode)
    signs = torch.where(torch.arange(96) // 8 % 2 == 0, 1, -1)
    extreme = torch.where(torch.arange(2112)[:, None] % 3 == 0, signs, -signs).mul(128).clamp(max=127)
    ones = torch.ones(96, dtype=torch.bfloat16)
    case = case.but(
        input=(signs * ones).expand(5, 96),
        gamma0=ones * 4,
        beta0=ones * 0,
        wdqkv=extreme.to(torch.int8).view(1, 2112, 3, 32).transpose(1, 2),
    )
    case.matrices = case.matrices | {"wdqkv": extreme}
    case.check(run(case, target))


@each_quant_mode
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_nan_or_infinity_spoils_its_own_token_alone(target, quant_mode, poison):
    case = problem(0, quant_mode)
    arguments = case.on(target.device, input=case.arguments["input"].clone())
    arguments["input"][2, 37] = poison
    q, cache, _, _ = mla_preprocess(**arguments)
    q, rows = q.cpu(), rows_of(cache, 0)[case.arguments["slotmapping"]]
    assert q[2].isnan().all() and rows[2].isnan().all()
    assert_tokens_close(q[[0, 1, 3, 4]], case.expected[0][[0, 1, 3, 4]])
    assert_tokens_close(rows[[0, 3, 4]], case.expected[1][[0, 3, 4]])


def spread_out(tensor):
    """The same values at an odd address, with a gap after each."""
    return tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor)


@pytest.mark.parametrize(("cache_mode", "quant_mode"), [(0, 3), (1, 1), (2, 0), (3, 2)])
def test_any_strides(target, cache_mode, quant_mode):
    case = problem(cache_mode, quant_mode, torch.float16)
    arguments = {k: spread_out(v) if torch.is_tensor(v) else v for k, v in case.on(target.device).items()}
    case.check(mla_preprocess(**arguments))
    assert not arguments["kv_cache"]._base[..., 0].cpu().any()


def test_caches_that_are_slices_of_one_buffer(target):
    case = problem(1, 1)
    arguments = case.on(target.device)
    layers = torch.cat((arguments["kv_cache"], arguments["kv_cache_rope"]), 3)[:, None].repeat(1, 2, 1, 1, 1)
    before = layers.cpu().clone()
    case.check(
        mla_preprocess(
            **arguments | {"kv_cache": layers[:, 1, ..., :512], "kv_cache_rope": layers[:, 1, ..., 512:]}
        )
    )
    assert torch.equal(layers.cpu()[:, 0], before[:, 0])


def test_only_the_caches_are_written_and_autograd_knows(target):
    case = problem(2, 0)
    arguments = {k: v.clone() if torch.is_tensor(v) else v for k, v in case.on(target.device).items()}
    versions = {name: value._version for name, value in arguments.items() if torch.is_tensor(value)}
    first = mla_preprocess(**arguments)
    for name, version in versions.items():
        written = name.startswith("kv_cache")
        assert (arguments[name]._version > version) == written, name
        assert torch.equal(arguments[name].cpu(), case.arguments[name]) != written, name
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, run(case, target), strict=True))


@each_cache_mode
def test_the_module_with_its_own_cache(target, cache_mode):
    case = problem(cache_mode, cache_mode, nz_wuk=cache_mode == 1)
    module = MlaPreprocess(**split(case.arguments)[0]).to(target.device)
    caches = dict(zip(("kv_cache", "kv_cache_rope"), module.allocate_cache(2), strict=True))
    case = case.but(
        **{name: None if cache is None else cache.cpu().clone() for name, cache in caches.items()}
    )
    arguments = case.on(target.device) | caches
    with torch.inference_mode():
        case.check(module(*(arguments[name] for name in PER_CALL)))

    latent, rope = (part.cpu() for part in read_cache(*caches.values(), arguments["slotmapping"]))
    expected = case.expected[1].split(512, 1) if cache_mode == 0 else case.expected[1::2]
    stored = (case.arguments["slotmapping"] >= 0)[:, None]
    assert_tokens_close(latent, expected[0] * stored)
    assert_tokens_close(rope, expected[1] * stored)
    for name, saved in module.state_dict().items():
        assert torch.equal(saved.cpu(), case.arguments[name]), name


def test_a_backward_raises(target):
    case = problem(1, 1)
    arguments = case.on(target.device)
    outputs = mla_preprocess(**arguments | {"input": arguments["input"].clone().requires_grad_()})
    case.check(tuple(output.detach() for output in outputs))
    with pytest.raises(RuntimeError, match="is for inference and has no derivative"):
        outputs[0].sum().backward()
