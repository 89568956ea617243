"""A Triton driver for a GPU that is not there: kernels compile for it, and their launches are recorded.

Calling a back end's function on meta tensors thus compiles exactly what it would launch on that GPU.
"""

import contextlib
import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import max_shared_mem
from triton.runtime import driver


class Model(NamedTuple):
    target: GPUTarget
    processors: int
    shared_bytes: int


MODELS = {
    "sm_80": Model(GPUTarget("cuda", 80, 32), 108, 163 * 1024),  # A100
    "sm_90": Model(GPUTarget("cuda", 90, 32), 132, 227 * 1024),  # H100, H200
    "gfx942": Model(GPUTarget("hip", "gfx942", 64), 304, 64 * 1024),  # MI300X: 64 lanes, like MetaX
}


@functools.cache
def _assembler_report(kernel):
    ptx = kernel.asm["ptx"]
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    fusion = [] if kernel.metadata.enable_fp_fusion else ["--fmad=false"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={architecture}", *fusion, "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


@functools.cache
def _disassemble(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


class Launched(NamedTuple):
    kernel: triton.compiler.CompiledKernel
    grid: tuple[int, int, int]
    device: str | int
    stream: int
    arguments: tuple

    @property
    def name(self):
        return self.kernel.name

    def spilled_bytes(self):
        return int(re.search(r"(\d+) bytes spill stores", _assembler_report(self.kernel))[1])

    def sass(self):
        return _disassemble(self.kernel)

    def bytes_loaded(self, bits=None):
        """What the machine code's global loads, or those that are `bits` wide, fetch for a thread."""
        loads = re.findall(r"\bLDG(?:STS)?\.E(\S*)", self.sass())
        widths = [int(m[1]) if (m := re.search(r"\.[US]?(\d+)\b", load)) else 32 for load in loads]
        return sum(width for width in widths if bits in (None, width)) // 8


class AbsentGpu:
    """The part of Triton's driver interface that compiling and launching use."""

    def __init__(self, name):
        self.name, self.model = name, MODELS[name]
        self.device, self.stream = name, 0  # Triton keeps compiled kernels by device
        self.launches = []
        properties = {
            "multiprocessor_count": self.model.processors,
            "max_shared_mem": self.model.shared_bytes,
        }
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: properties,
            load_binary=lambda *_: (object(), None, 0, 0, 1024),
        )

    def get_current_target(self):
        return self.model.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def launcher_cls(self, source, metadata):
        def record(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *arguments):
            assert len(arguments) == len(source.fn.arg_names)
            compiled = source.fn.device_caches[driver.active.device][0].values()
            kernel = next(kernel for kernel in compiled if kernel.src is source)
            driver.active.launches.append(
                Launched(kernel, (x, y, z), driver.active.device, stream, arguments)
            )

        return record


@contextlib.contextmanager
def absent_gpu(name):
    """Inside, meta tensors stand for tensors on the GPU model `name`."""
    gpu = AbsentGpu(name)
    driver.set_active(gpu)
    try:
        yield gpu
    finally:
        driver.set_active(None)
        max_shared_mem.cache_clear()
        forget_plans()


def launches(call, model="sm_90"):
    with absent_gpu(model) as gpu:
        call()
    assert gpu.launches
    return gpu.launches


def forget_plans():
    for name, module in list(sys.modules.items()):
        if name.startswith("apex._backends.triton."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
