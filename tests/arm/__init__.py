"""The NEON kernels, cross-compiled and run under qemu, in place of the module of an instruction set.

A call is sent as 64-bit words: the kernel's name, the thread count, the bytes of each storage, and the
arguments. The answer is the kernel's result and every storage again. `make test-arm` builds the host.
"""

import ctypes
import functools
import struct
import subprocess
from pathlib import Path

import torch

HOST = Path(__file__).parents[2] / "build/arm/host"
NONE, INTEGER, REAL, TENSOR, SEQUENCE = range(5)
DTYPES = ["float32", "bfloat16", "float16", "float64", "bool", "uint8", "int8", "int32", "int64"]


def _words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def _encode(value, storages):
    """Adds the address and size of each tensor's storage to `storages`."""
    if isinstance(value, int):
        return _words(INTEGER, value)
    if isinstance(value, float):
        return _words(REAL) + struct.pack("d", value)
    if isinstance(value, list | tuple):
        return _words(SEQUENCE, len(value)) + b"".join(_encode(item, storages) for item in value)
    if value is None:
        return _words(NONE)
    storage = value.untyped_storage()
    index = storages.setdefault((storage.data_ptr(), storage.nbytes()), len(storages))
    dtype = DTYPES.index(str(value.dtype).removeprefix("torch."))
    dims = [number for dim in zip(value.shape, value.stride(), strict=True) for number in dim]
    return _words(TENSOR, index, value.storage_offset() * value.itemsize, dtype, value.dim(), *dims)


@functools.cache
def _host():
    return subprocess.Popen(["qemu-aarch64", HOST], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _call(name, *arguments):
    host, storages = _host(), {}
    encoded = _encode(arguments, storages)
    host.stdin.write(_words(len(name)) + name.encode() + _words(torch.get_num_threads(), len(storages)))
    for address, size in storages:
        host.stdin.write(_words(size) + ctypes.string_at(address, size))
    host.stdin.write(encoded)
    host.stdin.flush()
    (result,) = struct.unpack("d", host.stdout.read(8))
    for address, size in storages:
        ctypes.memmove(address, host.stdout.read(size), size)
    return result


class Kernels:
    def __getattr__(self, name):
        return functools.partial(_call, name)
