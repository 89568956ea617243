"""The emulator refuses what CANN refuses, and its controls work. Nothing here goes through apex."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch_npu

import cann

FLOAT32 = 0


class RawAbs:
    """aclnnAbs called by hand, so that a test can break each rule of the two-phase protocol."""

    def __init__(self):
        self.library = ctypes.CDLL("libopapi_math.so")
        self.library.aclCreateTensor.restype = ctypes.c_void_p
        self.executor = ctypes.c_void_p()
        self.descriptors = []

    def describe(self, tensor, *, storage_size=None, skipped_bytes=0):
        shape = (ctypes.c_int64 * 1)(tensor.numel())
        storage = (ctypes.c_int64 * 1)(storage_size or tensor.numel())
        zero, one = ctypes.c_int64(0), ctypes.c_uint64(1)
        address = ctypes.c_void_p(tensor.data_ptr() + skipped_bytes)
        created = self.library.aclCreateTensor(
            shape, one, FLOAT32, None, zero, cann.ND, storage, one, address
        )
        self.descriptors.append(ctypes.c_void_p(created))
        return self.descriptors[-1]

    def plan(self, x, out):
        size = ctypes.c_uint64()
        return self.library.aclnnAbsGetWorkspaceSize(x, out, ctypes.byref(size), ctypes.byref(self.executor))

    def launch(self, device=0):
        stream = ctypes.c_void_p(torch.npu.current_stream(device).npu_stream)
        return self.library.aclnnAbs(None, ctypes.c_uint64(0), self.executor, stream)

    def destroy_descriptors(self):
        while self.descriptors:
            self.library.aclDestroyTensor(self.descriptors.pop())


@pytest.fixture
def raw():
    before = cann.live()
    call = RawAbs()
    yield call
    call.destroy_descriptors()
    assert cann.live() == before


@pytest.fixture
def x():
    return torch.arange(-4.0, 4.0).npu()


def test_a_plan_computes_nothing_and_allows_one_launch(raw, x):
    out = torch.zeros(8).npu()
    before = cann.live()
    assert raw.plan(raw.describe(x), raw.describe(out)) == 0
    assert cann.live() == before | {
        "descriptors": before["descriptors"] + 2,
        "executors": before["executors"] + 1,
    }
    assert not out.cpu().any()
    assert raw.launch() == 0
    assert torch.equal(out.cpu(), x.cpu().abs())
    assert raw.launch() != 0


def test_bad_descriptors_are_refused(raw, x):
    assert raw.plan(raw.describe(x), None) == cann.NULL_POINTER
    assert raw.plan(raw.describe(x), raw.describe(x[:4])) == cann.INVALID
    assert raw.plan(raw.describe(x), raw.describe(x, storage_size=7)) == cann.INVALID
    assert raw.plan(raw.describe(x), raw.describe(x, skipped_bytes=4)) == cann.INVALID


def test_descriptors_must_outlive_the_launch(raw, x):
    assert raw.plan(raw.describe(x), raw.describe(x)) == 0
    raw.destroy_descriptors()
    assert raw.launch() != 0


@pytest.mark.parametrize("device", ["cpu", "npu:1"])
def test_memory_must_be_on_the_launching_device(raw, x, device):
    elsewhere = x.to(device)
    assert raw.plan(raw.describe(x), raw.describe(elsewhere)) == 0
    assert raw.launch() == cann.KERNEL_FAULT


def test_the_stream_must_belong_to_the_current_device(raw, x):
    x.to("npu:1").abs()
    assert raw.plan(raw.describe(x), raw.describe(x)) == 0
    assert raw.launch(device=1) != 0


def test_the_host_cannot_read_device_memory(x):
    read = f"import ctypes; ctypes.string_at({x.data_ptr()}, 4)"
    assert x.data_ptr() >> 48, "an address that the host could have mapped"
    assert subprocess.run([sys.executable, "-c", read]).returncode == -signal.SIGSEGV


@pytest.mark.parametrize(
    ("call", "status"),
    [
        (lambda x: torch_npu.npu_rms_norm(x, x.flatten()[:8].half()), cann.INVALID),
        (lambda x: torch_npu.npu_rms_norm(x, x.flatten()[:4]), cann.TILING),
        (lambda x: torch_npu.npu_rotary_mul(x[..., :7], x[..., :7], x[..., :7]), cann.TILING),
        (lambda x: torch.mm(x[0, 0].int(), x[0, 0].int().T), cann.INVALID),
    ],
)
def test_operators_refuse_with_the_vendors_status(call, status):
    x = torch.ones(2, 3, 2, 8).npu()
    with pytest.raises(RuntimeError, match=f"status {status}"):
        call(x)


@pytest.mark.parametrize(("width", "rounded"), [(128, True), (1024, False), (20, False)])
def test_layer_norm_rounds_its_statistics_to_the_weights_dtype(width, rounded):
    x, weight = torch.randn(16, width).bfloat16().npu(), torch.ones(width).bfloat16().npu()
    with cann.trace() as trace:
        rstd = torch.native_layer_norm(x, [width], weight, weight, 1e-5)[2].float().cpu()
    assert trace.call("aclnnLayerNorm").args["rstdOutOptional"].dtype == torch.float32
    assert torch.equal(rstd, rstd.bfloat16().float()) == rounded


def test_rope_takes_a_long_table_for_another_layout():
    x, table = torch.randn(4, 2, 3, 32).npu(), torch.randn(6, 1, 1, 32).npu()
    right, wrong = (torch_npu.npu_rotary_mul(x, cos, cos) for cos in (table[:4], table))
    assert not torch.allclose(right.cpu(), wrong.cpu())


def test_threads_overwrite_each_others_tiling_of_the_rope_gradient():
    dy, table = torch.ones(4, 2, 3, 32).npu(), torch.ones(4, 1, 1, 32).npu()

    def is_poisoned(_):
        return torch.ops.npu.npu_rotary_mul_backward(dy, dy, table, table)[0].cpu().isnan().any().item()

    assert not is_poisoned(0)
    with cann.slow_launches(0.2), ThreadPoolExecutor(2) as pool:
        assert any(pool.map(is_poisoned, range(2)))


def test_an_output_that_the_kernel_leaves_is_poisoned():
    x, table = torch.randn(2, 2, 2, 32).npu(), torch.ones(1, 1, 1, 32).npu()
    assert torch_npu.npu_rotary_mul(x, table, table).cpu().isnan().all()  # this tiling covers no row


def test_a_trace_records_arguments_launches_syncs_and_uploads():
    stream = torch.npu.Stream(1)
    with cann.trace() as trace, torch.npu.stream(stream):
        x = torch.ones(3, 8).to("npu:1")
        torch_npu.npu_rms_norm(x[1:], x[0], 0.25)[0].sort()
    call = trace.call("aclnnRmsNorm")
    assert call.args["x"] == cann.Tensor((2, 8), torch.float32, (8, 1), 8, cann.ND, (24,), 0)
    assert (call.args["x"].data_ptr, call.args["epsilon"]) == (x[1:].data_ptr(), 0.25)
    assert (call.device, call.stream) == (1, stream.npu_stream)
    assert (call.launching_thread == threading.get_native_id()) == (
        os.environ.get("TASK_QUEUE_ENABLE") == "0"
    )
    assert trace.launches == ["aclnnRmsNorm", "aten::sort"]
    assert trace.uploads == [96]
    assert trace.syncs


@pytest.mark.parametrize("waits", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero])
def test_a_sync_is_counted_only_where_the_host_waits(waits, x):
    with cann.trace() as quiet:
        total = x.cumsum(0).sum()
    with cann.trace() as waiting:
        waits(total)
    assert not quiet.syncs
    assert waiting.syncs


def test_a_fault_spares_the_first_calls_and_ends_with_its_block(raw, x):
    with cann.failing("aclnnAbs", cann.RUNTIME_ERROR, after=1):
        statuses = [raw.plan(raw.describe(x), raw.describe(x)) or raw.launch() for _ in range(2)]
    assert statuses == [0, cann.RUNTIME_ERROR]
    assert x.abs().sum().item() == 16


def test_no_kernels_computes_nothing(x):
    with cann.no_kernels():
        x.zero_()
    assert x.abs().sum().item() == 16


def test_streams_can_report_a_capture(x):
    with cann.capturing():
        assert torch.npu.is_current_stream_capturing()
        with pytest.raises(RuntimeError, match="107027"):
            torch.npu.synchronize()
    assert not torch.npu.is_current_stream_capturing()


def test_an_old_release_and_hidden_operators():
    code = """
        import ctypes, torch
        find = ctypes.CDLL(None).dlsym
        find.restype, find.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p]
        for library in ["libopapi.so", "libopapi_nn.so"]:
            names = ["aclnnMm", "aclnnRmsNorm", "aclnnFastLayerNorm"]
            print([name for name in names if find(ctypes.CDLL(library)._handle, name.encode())])
    """
    printed = cann.run_python(code, hide=["aclnnRmsNorm"], CANN_VERSION="8.2.RC1")
    assert printed.splitlines() == ["['aclnnMm']", "[]"]


def test_each_operator_has_a_header():
    toolkit = Path(os.environ["ASCEND_HOME_PATH"])
    headers = "".join(path.read_text(encoding="utf-8") for path in toolkit.glob("include/aclnnop/*.h"))
    symbols = subprocess.check_output(["nm", "-D", toolkit / "lib64/libopapi.so"], text=True)
    declared, exported = (set(re.findall(r"aclnn\w+GetWorkspaceSize", text)) for text in (headers, symbols))
    assert declared == exported
    assert "aclnnRmsNormGetWorkspaceSize" in declared


def test_random_ops_draw_from_the_devices_generator():
    host_state = torch.get_rng_state()
    draws = []
    for _ in range(2):
        torch.npu.manual_seed(0)
        draws.append(torch.cat([torch.randn(4, device="npu"), torch.empty(4, device="npu").uniform_()]).cpu())
    assert torch.equal(*draws)
    assert not torch.equal(draws[0][:4], torch.randn(4, device="npu").cpu())
    assert torch.equal(torch.get_rng_state(), host_state)


def test_a_plain_model_trains_as_on_the_cpu():
    def losses(device):
        torch.manual_seed(0)
        layers = [torch.nn.Embedding(10, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 10)]
        model, tokens = torch.nn.Sequential(*layers).to(device), torch.randint(10, (16,)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(tokens), tokens)
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert list(losses("npu")) == pytest.approx(list(losses("cpu")), rel=1e-4)
