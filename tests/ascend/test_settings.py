"""The layers under each of torch_npu's ways to launch, and on CANN releases and chips that lack operators."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cann
import pytest
import torch
from layer_cases import CASES, FUNCTIONS, MODULES

import apex.npu
from apex.normalization import fused_layer_norm as norms
from apex.transformer.functional.fused_softmax import scaled_masked_softmax
from ascend.support import assert_matches_cpu, assert_nothing_leaked, in_new_process, prepare, randn

LAYERS = [*MODULES, *FUNCTIONS]
FUSED = [
    *("aclnnFastLayerNorm", "aclnnRmsNorm", "aclnnRmsNormGrad", "aclnnGeluV2", "aclnnGeluBackwardV2"),
    *("aclnnScaledMaskedSoftmax", "aclnnScaledMaskedSoftmaxBackward"),
    *("aclnnRotaryPositionEmbedding", "aclnnRotaryPositionEmbeddingGrad"),
]


def check_layers(device, stream=None):
    """Runs each layer with the caller ahead of the queue. Returns the calls that were made."""
    torch.zeros(1, device=device)  # torch_npu has no default stream for a device before its first use
    calls = []
    for name in LAYERS:
        with torch.npu.stream(stream or torch.npu.default_stream(device)):
            run = prepare(CASES[name], device)
            handle = torch.npu.current_stream(device).npu_stream
            torch.npu.set_device(0)  # the tensors alone must choose the device
            with cann.trace() as trace, cann.slow_launches(0.0005):
                results = run()
            assert_matches_cpu(name, results)
        assert {(call.device, call.stream) for call in trace.calls} == {(torch.device(device).index, handle)}
        calls += trace.calls
    assert_nothing_leaked()
    return calls


def check_devices_and_streams():
    calls = check_layers("npu:0") + check_layers("npu:1", torch.npu.Stream("npu:1"))
    assert {call.name for call in calls} >= set(FUSED)
    return calls


def test_second_device():
    check_layers("npu:1")
    assert torch.npu.current_device() == 0


def test_side_stream():
    check_layers("npu:0", torch.npu.Stream())


@pytest.mark.parametrize("queue", [0, 1, 2])
def test_task_queue(queue):
    # Without caching, memory that is freed too early is really gone.
    code = f"""
        from ascend.test_settings import check_devices_and_streams
        calls = [call for call in check_devices_and_streams() if call.name == "aclnnRmsNorm"]
        assert {{call.planning_thread == call.launching_thread for call in calls}} == {{{queue == 0}}}
    """
    in_new_process(code, TASK_QUEUE_ENABLE=queue, PYTORCH_NO_NPU_MEMORY_CACHING=int(queue == 1))


def test_transfer_to_npu():
    in_new_process("""
        from torch_npu.contrib import transfer_to_npu
        from ascend.test_settings import FUSED, LAYERS
        launches = set()
        for name in LAYERS:
            run = prepare(CASES[name], "cuda")
            with cann.trace() as trace:
                results = run()
            assert results[0].is_cuda and results[0].device.type == "npu"
            assert_matches_cpu(name, results)
            launches.update(trace.launches)
        assert launches >= set(FUSED)
    """)


def check_without_fused_operators():
    assert not {call.name for call in check_layers("npu:0")} & set(FUSED)

    x = randn(3, 256, dtype=torch.half) + 100
    stats = torch.ops.apex.norm(x, x[0], x[1], [256], 1e-5, False, x.dtype)[1]
    torch.testing.assert_close(stats[1].cpu(), x.cpu().float().mean(1))  # not rounded to 16 bits

    scores = torch.tensor([[40000.0, 39968.0]], dtype=torch.half)
    assert scaled_masked_softmax(scores.npu(), None, 4.0).tolist() == [[1, 0]]


def test_older_cann():
    code = """
        from ascend.test_settings import check_without_fused_operators
        from ascend.test_like_torch_npu import check_layer_norm
        check_without_fused_operators()
        check_layer_norm("aclnnLayerNorm", torch.bfloat16, torch.float32)
        total, ones = torch.zeros(2, 2).npu(), torch.ones(257, 2).bfloat16().npu()
        torch.ops.apex.accumulate_weight_grad(total, ones, ones)
        assert total[0, 0].item() == 257  # which bfloat16 cannot hold
    """
    in_new_process(code, hide=FUSED, CANN_VERSION="8.2.RC1")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch_npu does not know this chip")
def test_other_chip():
    code = "from ascend.test_settings import *; check_without_fused_operators()"
    in_new_process(code, CANN_SOC="Ascend950PR_9599")


def test_threads():
    x = randn(4, 32)
    expected, together = norms.fused_rms_norm(x, (32,)).cpu(), threading.Barrier(4)

    def work(index):
        together.wait()
        with torch.npu.stream(torch.npu.Stream() if index % 2 else None):
            return [norms.fused_rms_norm(x, (32,)) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        results = [result for batch in pool.map(work, range(4)) for result in batch]
    torch.npu.synchronize()
    assert all(torch.equal(result.cpu(), expected) for result in results)


def test_rope_backward_from_several_threads():
    """Autograd has a thread per device, and this operator's phase one is not reentrant."""
    inputs, table = [randn(4, batch, 2, 8) for batch in range(1, 5)], randn(4, 1, 1, 8)
    backward = lambda t: torch.ops.apex.rope(t, table, table, None, False, True)
    expected = [backward(t).cpu() for t in inputs] * 10
    with cann.slow_launches(0.002), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(backward, inputs * 10))
    torch.testing.assert_close([result.cpu() for result in results], expected, rtol=0, atol=0)


def test_determinism_reaches_cann_before_any_op_of_torch_npu():
    x, out = randn(4, 32), randn(4, 32)
    try:
        with cann.trace() as trace:
            torch.use_deterministic_algorithms(True)
            apex.npu.operator("Abs")(x, out)
    finally:
        torch.use_deterministic_algorithms(False)
    assert trace.call("aclnnAbs").deterministic
    with cann.trace() as trace:
        x.neg()
    assert not trace.call("aclnnNeg").deterministic
