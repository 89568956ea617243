"""Peak resident memory, which counts the kernels' own scratch space as well as torch's tensors."""

import ctypes
import re
from pathlib import Path
from typing import Any

from .case import Call


def resident_bytes(field: str = "VmRSS") -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def peak_of(call: Call) -> tuple[Any, int]:
    """Its result, and the most memory that it held at once."""
    ctypes.CDLL(None).malloc_trim(0)  # or an allocation could hide in pages that were freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes()
    result = call()
    return result, resident_bytes("VmHWM") - before
