"""Builds the `apex-0.1+<target>` wheel. APEX_TARGET is cpu, cuda, metax or ascend; unset, it is detected."""

import os
import re
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

VERSION = "0.1"
TARGETS = ("cpu", "cuda", "metax", "ascend")

cpu = runpy.run_path("csrc/cpu/build.py")
CPU_MODULES = [Extension(f"apex._backends.cpu._{isa}", [], py_limited_api=True) for isa in cpu["ISA_FLAGS"]]


class BuildExtensions(build_ext):
    def build_extensions(self) -> None:
        cpu["build"](Path(self.build_temp, "cpu"), Path(self.build_lib))
        for extension in self.extensions:
            if extension not in CPU_MODULES:
                self.build_extension(extension)


def detect_target() -> str:
    if "ASCEND_HOME_PATH" in os.environ or Path("/dev/davinci_manager").exists():
        return "ascend"
    if "MACA_PATH" in os.environ:
        return "metax"
    has_driver = Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi")  # WSL lacks the device file
    return "cuda" if has_driver else "cpu"


def maca_version() -> str:
    path = Path(os.environ.get("MACA_PATH", "/opt/maca"), "Version.txt")  # "Version:2.29.2.7"
    found = re.search(r"\d+(\.\d+)+", path.read_text()) if path.is_file() else None
    if not found:
        raise SystemExit(
            f"The metax wheel is named after the MACA version, but {path} gives none. Set MACA_PATH."
        )
    return found[0]


target = os.environ.get("APEX_TARGET") or detect_target()
if target not in TARGETS:
    raise SystemExit(f"APEX_TARGET is {target!r}, but must be one of {', '.join(TARGETS)}")
local_version, requirements, extensions = target, ["torch>=2.4"], list(CPU_MODULES)
if target == "cuda":
    requirements.append("triton>=3.0")  # no upper bound: torch's CUDA wheels each pin their own
elif target == "metax":  # MetaX's Triton comes with its torch, and PyPI's would replace it
    local_version = f"metax{maca_version()}"
elif target == "ascend":
    ascend = runpy.run_path("csrc/ascend/build.py")
    local_version = ascend["local_version"]()
    extensions.append(ascend["extension"]())

setup(
    version=f"{VERSION}+{local_version}",
    install_requires=requirements,
    package_dir={"": "shims", "apex": "apex"},
    packages=[".".join(path.parent.parts) for path in Path("apex").rglob("__init__.py")],
    py_modules=[path.stem for path in Path("shims").glob("*.py")],
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtensions},
    options={
        "build": {"build_base": f"build/wheels/{local_version}"},  # a wheel takes all that its folder holds
        "bdist_wheel": {"py_limited_api": target != "ascend" and "cp310"},
    },
)
