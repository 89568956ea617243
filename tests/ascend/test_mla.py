"""MLA preprocess at DeepSeek's hidden size, where ATB computes it. tests/test_mla.py covers the other sizes."""

import threading

import cann
import pytest
import torch
import torch_npu
from mla_reference import assert_tokens_close, problem

from apex.mla import mla_preprocess
from ascend.support import in_new_process

ATB = "AtbMLAPreprocess"
CACHES = ("kv_cache", "kv_cache_rope")


@pytest.fixture
def private_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False


def deepseek(*modes, **sizes):
    return problem(*modes, **{"hidden": 7168, "heads": 1} | sizes)


def run(case, arguments=None):
    """Check a call, which must neither wait for the device nor copy to it, and return its trace."""
    arguments = arguments or case.on("npu")
    with cann.trace() as trace:
        outputs = mla_preprocess(**arguments)
    case.check(outputs)
    assert not trace.syncs and not trace.uploads
    return trace


def cast_to_nz(arguments):
    """As vllm-ascend prepares them, and as torch_npu's binding needs them."""
    names = [
        "wdqkv",
        "wuq",
        *["wuk"] * (arguments["wuk"].dim() == 4),
        *CACHES * (arguments["cache_mode"] > 1),
    ]
    return arguments | {name: torch_npu.npu_format_cast(arguments[name], cann.FRACTAL_NZ) for name in names}


@pytest.mark.parametrize("cache_mode", range(4))
@pytest.mark.parametrize("quant_mode", range(2))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_one_launch_after_the_slots_are_guarded(cache_mode, quant_mode, dtype):
    case = deepseek(cache_mode, quant_mode, dtype, nz_wuk=(cache_mode + quant_mode) % 2 == 1)
    arguments = case.on("npu")
    trace = run(case, arguments)
    assert len(trace.launches) == 4 and trace.launches[-1] == ATB
    given = trace.call(ATB).args
    assert given["wdqkv"].data_ptr == arguments["wdqkv"].data_ptr()
    assert given["kvCacheOut0"].data_ptr == arguments["kv_cache"].data_ptr()


@pytest.mark.parametrize(
    ("cache_mode", "quant_mode", "dtype"),
    [(1, 1, torch.bfloat16), (2, 0, torch.float16), (3, 0, torch.bfloat16)],
)
@pytest.mark.usefixtures("private_formats")
def test_torch_npus_binding_hands_atb_the_same(cache_mode, quant_mode, dtype):
    case = deepseek(cache_mode, quant_mode, dtype, nz_wuk=cache_mode == 3)
    arguments = cast_to_nz(case.on("npu"))
    trace = run(case, arguments)
    assert len(trace.launches) == 4, "a tensor in FRACTAL_NZ format was copied"
    ours = trace.call(ATB).args

    outputs = mla_preprocess(**arguments)
    del arguments["epsilon"]
    arguments["cache_mode"] = ("krope_ctkv", "int8_nzcache", "nzcache")[cache_mode - 1]
    arguments["quant_mode"] = ("per_tensor_quant_asymm", "per_token_quant_symm")[quant_mode]
    arguments |= zip(("q_out0", "kv_cache_out0", "q_out1", "kv_cache_out1"), outputs, strict=True)
    with cann.trace() as trace:
        torch_npu.atb.npu_mla_preprocess(**arguments)
    theirs = trace.call(ATB).args

    def seen_by_atb(name, value):
        if not isinstance(value, cann.Tensor):
            return value
        fresh = name in ("slotmapping", "qOut0", "qOut1")
        return value.shape, value.dtype, value.format, None if fresh else value.data_ptr

    differing = {name for name in theirs if seen_by_atb(name, theirs[name]) != seen_by_atb(name, ours[name])}
    # The native kernels ignore these. torch_npu passes zeros and 1e-5, we the values that hold.
    assert differing == {"wdqDim", "qRopeDim", "kRopeDim", "epsilon"}


def test_a_long_batch_is_split():
    case, order = deepseek(1, 1, tokens=130), torch.arange(1027) % 130  # repeated, to spare the reference
    arguments = case.on("npu", **{name: case.arguments[name][order] for name in ("input", "cos", "sin")})
    slots = torch.full((1027,), -1, dtype=torch.int32)
    slots[-130:] = case.arguments["slotmapping"][order[-130:]]
    with cann.trace() as trace:
        q_nope, cache, q_rope, rope_cache = mla_preprocess(**arguments | {"slotmapping": slots.npu()})
    case.check((q_nope[:130], cache, q_rope[:130], rope_cache))
    assert_tokens_close(q_nope.cpu(), case.expected[0][order])
    assert_tokens_close(q_rope.cpu(), case.expected[2][order])
    assert [call.args["input"].shape[0] for call in trace.calls if call.name == ATB] == [1024, 3]


@pytest.mark.parametrize("cache_mode", [0, 2])
def test_a_slot_outside_the_cache_never_reaches_atb(cache_mode):
    """The emulated ATB fails its launch on one."""
    slots = torch.tensor([255, 256, -2, 2**31 - 1, -(2**31)], dtype=torch.int32)
    case = deepseek(cache_mode).but(slotmapping=slots)
    arguments = case.on("npu")
    assert ATB in run(case, arguments).launches
    assert torch.equal(arguments["slotmapping"].cpu(), slots)


@pytest.mark.parametrize(("cache_mode", "block_size"), [(0, 200), (2, 16), (3, 256)])
def test_a_block_size_that_atb_lacks(cache_mode, block_size):
    assert ATB in run(deepseek(cache_mode, block_size=block_size)).launches


def test_strided_tensors_and_caches():
    case = deepseek(1, 0)
    arguments = case.on("npu")
    for name in "input", "cos", "wuk", "slotmapping", *CACHES:
        arguments[name] = arguments[name].new_zeros(*arguments[name].shape, 2)[..., 1].copy_(arguments[name])
    assert ATB in run(case, arguments).launches
    assert not arguments["kv_cache"]._base[..., 0].cpu().any()


@pytest.mark.usefixtures("private_formats")
def test_a_private_format_that_reorders_the_elements():
    case = deepseek(1, 1)
    arguments = case.on("npu")
    for name in "input", "wuk", *CACHES:
        arguments[name] = torch_npu.npu_format_cast(arguments[name], cann.FRACTAL_NZ)
    assert ATB in run(case, arguments).launches


@pytest.mark.parametrize(("quant_mode", "epsilon"), [(1, 1e-5), (2, 1e-6), (3, 1e-6)])
@pytest.mark.usefixtures("private_formats")
def test_what_atb_cannot_compute_is_composed(quant_mode, epsilon):
    case = deepseek(3, quant_mode)
    case = case.but(input=case.arguments["input"] * 1e-3, epsilon=epsilon)
    assert ATB not in run(case, cast_to_nz(case.on("npu"))).launches


def test_operations_are_reused():
    run(case := deepseek(1, 1))
    before = cann.live()
    run(case)
    assert cann.live() == before


def test_a_graph_gets_an_operation_and_a_workspace_of_its_own():
    run(case := deepseek(1, 1))
    arguments, before = case.on("npu"), cann.live()
    torch.npu.reset_peak_memory_stats()
    with cann.capturing(), cann._setting("workspace_bytes", 64 << 20):
        outputs = mla_preprocess(**arguments)
    assert torch.npu.max_memory_allocated() >= torch.npu.memory_allocated() + (64 << 20)
    case.check(outputs)
    with cann.capturing(), cann.failing(f"{ATB}GetWorkspaceSize"), pytest.raises(RuntimeError, match=ATB):
        mla_preprocess(**arguments)
    assert cann.live() == before


def test_each_device_has_its_context_and_each_call_its_stream():
    case = deepseek(1, 1)
    for device in 0, 1:
        arguments, stream = case.on(f"npu:{device}"), torch.npu.Stream(device)
        with torch.npu.stream(stream):
            call = run(case, arguments).call(ATB)
        assert (call.device, call.stream) == (device, stream.npu_stream)


def test_threads_that_run_ahead_of_the_queue_keep_their_own_tensors():
    first = deepseek(1, 1)
    cases = [first, first.but(input=-first.arguments["input"])]
    arguments, outputs = [case.on("npu") for case in cases], {}

    def call(index):
        outputs[index] = mla_preprocess(**arguments[index])

    threads = [threading.Thread(target=call, args=(index,)) for index in range(2)]
    with cann.slow_launches():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for index, case in enumerate(cases):
        case.check(outputs[index])


@pytest.mark.slow
def test_without_atb_it_is_composed_with_a_warning():
    code = """
        from mla_reference import assert_tokens_close, problem
        case = problem(1, 1, hidden=7168, heads=1)
        with pytest.warns(UserWarning, match="nnal/atb/set_env.sh"):
            case.check(apex.mla.mla_preprocess(**case.on("npu")))
    """
    in_new_process(code, hide=[ATB])
