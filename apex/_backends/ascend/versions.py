"""The extension is tied to one torch and one torch_npu, and its name says which.

The build runs this file too, so it imports nothing of ours.
"""

import importlib.metadata
import re

BUILD_COMMAND = (
    "pip install 'setuptools>=77' ninja && "
    "APEX_TARGET=ascend pip install --no-build-isolation --no-deps --force-reinstall ."
)


def installed() -> tuple[str, str]:
    """The versions of torch and torch_npu, without a suffix such as `+cpu`."""
    torch, torch_npu = (importlib.metadata.version(name).partition("+")[0] for name in ("torch", "torch_npu"))
    return torch, torch_npu


def extension_name(torch: str, torch_npu: str) -> str:
    return f"_torch_{torch}_npu_{torch_npu}".replace(".", "_")


def of_extension(name: str) -> tuple[str, str] | None:
    """The inverse of `extension_name`; None for any other module."""
    found = re.fullmatch(r"_torch_(\w+)_npu_(\w+)", name)
    return found and (found[1].replace("_", "."), found[2].replace("_", "."))
