"""Observe and steer the emulated CANN. Usable in any process started by `tests/cann/run`."""

import contextlib
import ctypes
import dataclasses
import functools
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

NULL_POINTER, INVALID, RUNTIME_ERROR, TILING, INNER_NULL = 161001, 161002, 361001, 561002, 561103
OUT_OF_MEMORY, KERNEL_FAULT = 207001, 507035
ND, FRACTAL_NZ = 2, 29


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor as its descriptor gave it. Two are equal when all but their addresses are."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int
    format: int
    storage_shape: tuple[int, ...]
    data_ptr: int = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass
class Call:
    """One operator call. The fields after `planning_thread` are None unless it was launched."""

    name: str
    args: dict  # by the vendor's parameter names; lists become tuples, and scalars Python numbers
    status: int  # of phase one
    planning_thread: int  # as threading.get_native_id()
    launching_thread: int | None = None
    device: int | None = None
    stream: int | None = None  # as torch.npu.Stream.npu_stream
    deterministic: bool | None = None


@dataclasses.dataclass
class Trace:
    calls: list[Call] = dataclasses.field(default_factory=list)
    launches: list[str] = dataclasses.field(
        default_factory=list
    )  # "aclnnMul"; "aten::sort" if run as CPU kernel
    syncs: list[str] = dataclasses.field(default_factory=list)  # whatever made the host wait for the device
    uploads: list[int] = dataclasses.field(default_factory=list)  # the bytes of each host-to-device copy

    def call(self, name):
        """The only call of the named operator."""
        found = [call for call in self.calls if call.name == name]
        assert len(found) == 1, (
            f"{name} was called {len(found)} times in {[call.name for call in self.calls]}"
        )
        return found[0]


_COUNTED = ("descriptors", "executors", "atb_operations", "atb_contexts")


class _Shared(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("tracing", "skip_kernels", "workspace_bytes", "launch_delay_us", "capturing", *_COUNTED)
    ]


@functools.cache
def _runtime():
    runtime = ctypes.CDLL("libascendcl.so")
    runtime.cann_take_events.restype = runtime.cann_library_of.restype = ctypes.c_char_p
    return runtime


def _shared():
    return _Shared.in_dll(_runtime(), "cann_shared")


def drain():
    """Wait until torch_npu's queues are empty, without a sync that a trace would count."""
    torch.npu.init()
    for device in range(torch.npu.device_count()):
        if torch.npu.max_memory_reserved(device):
            torch.npu.current_stream(device).query()


@contextlib.contextmanager
def _between_drains(start, stop):
    drain()
    start()
    try:
        yield
        drain()
    finally:
        stop()


def _setting(name, value):
    shared = _shared()
    before = getattr(shared, name)
    return _between_drains(lambda: setattr(shared, name, value), lambda: setattr(shared, name, before))


def _decode(value):
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    dtype = getattr(torch, value["dtype"])
    if "bytes" in value:
        return torch.frombuffer(bytearray(byte % 256 for byte in value["bytes"]), dtype=dtype).item()
    return Tensor(**{key: _decode(field) for key, field in value.items()} | {"dtype": dtype})


@contextlib.contextmanager
def trace():
    """Record what reaches CANN inside the block. The Trace is filled when the block ends."""
    assert not _shared().tracing, "traces do not nest"
    result, plans = Trace(), {}
    try:
        with _setting("tracing", 1):
            yield result
    finally:
        for event in map(json.loads, _runtime().cann_take_events().splitlines()):
            if event["kind"] == "plan":
                args = {name: _decode(value) for name, value in event["args"].items()}
                plans[event["plan"]] = Call(event["name"], args, event["status"], event["thread"])
            elif event["kind"] == "launch":
                result.launches.append(event["name"])
                if call := plans.get(event.get("plan")):
                    call.launching_thread, call.device = event["thread"], event["device"]
                    call.stream, call.deterministic = event["stream"], event["deterministic"]
            elif event["kind"] == "sync":
                result.syncs.append(event["name"])
            elif event["direction"] == 1:
                result.uploads.append(event["bytes"])
        result.calls += plans.values()


def live():
    """How many descriptors, executors, ATB operations and ATB contexts exist, once the queues are empty."""
    drain()
    return {name: getattr(_shared(), name) for name in _COUNTED}


def reset_live():
    """Make `live` count from now. torch_npu leaks the descriptors of its own calls that are refused."""
    drain()
    for name in _COUNTED:
        setattr(_shared(), name, 0)


def failing(function, code=RUNTIME_ERROR, *, after=0):
    """Make a function fail inside the block, once `after` calls have succeeded.

    It can be either phase of an operator, an aclCreate* of descriptors (which returns null), "aclrtMalloc",
    "aclrtMemcpy", "aclrtSynchronizeStream" or "atb::CreateContext". A failure on torch_npu's queue thread
    spoils the process, so provoke those in `run_python`.
    """
    set_fault = functools.partial(_runtime().cann_set_fault, function.encode())
    return _between_drains(lambda: set_fault(code, after), lambda: set_fault(0, 0))


def oversized_workspace():
    """Make every operator ask for more workspace than a device has, so that allocating it fails."""
    return _setting("workspace_bytes", 1 << 40)


def no_kernels():
    """Make both phases return at once, with no checks and no results, for timing the host."""
    return _setting("skip_kernels", 1)


def slow_launches(seconds=0.02):
    """Delay each launch, so that the caller runs ahead of the queue and faults of order or lifetime show."""
    return _setting("launch_delay_us", int(seconds * 1e6))


def capturing():
    """Make every stream report that it is being captured into a graph. Its work still runs, but a sync fails."""
    return _setting("capturing", 1)


def library_of(symbol):
    """The library in which dlsym last found an operator's symbol, or None."""
    path = _runtime().cann_library_of(symbol.encode())
    return Path(path.decode()) if path else None


def run_python(code, *, hide=(), **environment):
    """Run code in a new process and return what it prints. Fail if it does.

    `hide` names operators ("aclnnRmsNorm") or libraries ("libopapi_nn.so") in which dlsym is to find nothing.
    That takes a new process because callers keep what they have found.
    """
    hidden = {"CANN_HIDE": ",".join(hide)} if hide else {}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | hidden | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout
