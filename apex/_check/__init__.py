"""Reports versions, devices and back ends, and runs every op on each device against float64 on the CPU."""

import importlib.metadata
import platform
import warnings
from collections.abc import Sequence

import torch

import apex
from apex import _backends

from . import layers, mla, npu, optimizers, weight_grad
from .comparison import Check

CHECKS: dict[str, Check] = {**layers.CHECKS, **optimizers.CHECKS, **weight_grad.CHECKS, **mla.CHECKS}

# The largest error allowed, as a fraction of the largest value in the tensor.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def _versions() -> str:
    versions = {"apex": apex.__version__, "python": platform.python_version()}
    for name in ("apex", "torch", "torch_npu", "triton"):
        for distribution in importlib.metadata.distributions(name=name):
            versions[name] = distribution.version
            break
    return ", ".join(map(" ".join, versions.items())) + f" on {platform.system()} {platform.machine()}"


def _devices() -> list[torch.device]:
    accelerators = [
        kind for kind in ("cuda", "npu") if hasattr(torch, kind) and getattr(torch, kind).is_available()
    ]
    return [torch.device("cpu")] + [
        torch.device(kind, index)
        for kind in accelerators
        for index in range(getattr(torch, kind).device_count())
    ]


def _report_backend(device: torch.device) -> bool:
    """False if the device's own back end did not load."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.filterwarnings("always", "apex")
        name = _backends.by_device[device].__name__.rpartition(".")[2]
    if name == "cpu":
        name += f" ({_backends.load('cpu.library').isa}, {torch.get_num_threads()} threads)"
    elif device.type == "npu":
        name += f" ({npu.describe_software()})"
    hardware = (
        f" ({getattr(torch, device.type).get_device_name(device)})" if device.type in ("cuda", "npu") else ""
    )
    print(f"\n{device}{hardware}: back end {name}")
    failures = [
        str(complaint.message) for complaint in complaints if str(complaint.message).startswith("apex")
    ]
    for failure in failures:
        print(f"  FAILED: {failure}")
    return not failures


def _report_check(name: str, check: Check, device: torch.device) -> bool:
    cells, failures = [], []
    for dtype, tolerance in TOLERANCES.items():
        tolerance = getattr(check, "tolerance", tolerance)  # a quantised op has its own
        torch.manual_seed(0)
        try:
            error = check(device, dtype)
        except Exception as exception:  # the report goes on, to show all that is wrong
            cells.append("error")
            failures.append(f"{dtype}: {exception}")
            continue
        cells.append("-" if error is None else f"{error:.1e}")
        if error is not None and not error <= tolerance:
            failures.append(f"{dtype}: the error is above {tolerance}")
    print(f"  {name:<24}{''.join(f'{cell:>10}' for cell in cells)}  {'FAILED' if failures else 'ok'}")
    for failure in failures:
        print(f"    {failure}")
    return not failures


def check_install(devices: Sequence[torch.device] | None = None) -> bool:
    print(_versions())
    outcomes = []
    for device in devices or _devices():
        device = torch.empty(0, device=device).device
        outcomes.append(_report_backend(device))
        print(
            f"  {'largest error':<24}" + "".join(f"{str(d).removeprefix('torch.'):>10}" for d in TOLERANCES)
        )
        checks = CHECKS | npu.CHECKS if device.type == "npu" else CHECKS
        outcomes += [_report_check(name, check, device) for name, check in checks.items()]
    print("\nAll checks passed." if all(outcomes) else f"\n{outcomes.count(False)} checks FAILED.")
    return all(outcomes)
