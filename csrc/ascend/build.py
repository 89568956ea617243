"""How to build the Ascend extension: setup.py calls this, and running it builds the extension in place.

It imports neither torch nor torch_npu, which cannot be imported where there is no driver.
"""

import importlib.metadata
import importlib.util
import re
import runpy
from pathlib import Path

from setuptools import Distribution, Extension

SOURCES = Path("csrc/ascend")
VERSIONS = runpy.run_path("apex/_backends/ascend/versions.py")


def installed_versions() -> tuple[str, str]:
    try:
        return VERSIONS["installed"]()
    except importlib.metadata.PackageNotFoundError as error:
        raise SystemExit(
            f"The Ascend build compiles against the torch and torch_npu that you run, but finds no "
            f"{error.name}. By default pip builds in an isolated environment that hides them. "
            "With both installed, run:\n"
            f"    {VERSIONS['BUILD_COMMAND']}\n"
            "To build without the Ascend back end, set APEX_TARGET=cpu."
        ) from None


def local_version() -> str:
    """What follows the `+` in the wheel's version."""
    return f"ascend.torch{installed_versions()[0]}"


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def extension() -> Extension:
    name = VERSIONS["extension_name"](*installed_versions())
    torch, torch_npu = package_folder("torch"), package_folder("torch_npu")
    torch_config = (torch / "share/cmake/Torch/TorchConfig.cmake").read_text()
    headers = [torch / "include", torch_npu / "include", torch_npu / "include/third_party/acl/inc"]
    main = SOURCES / "module.cpp"
    # One translation unit, because torch's headers take longer to compile than all the sources together.
    included = sorted(set(SOURCES.glob("*.cpp")) - {main})
    return Extension(
        f"apex._backends.ascend.{name}",
        sources=[str(main)],
        depends=[str(path) for path in [*included, *SOURCES.glob("*.h"), SOURCES / "build.py"]],
        define_macros=[("APEX_MODULE_NAME", name)],
        extra_compile_args=[
            *("-std=c++20", "-O1", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"),
            *re.findall(r"-D_GLIBCXX_USE_CXX11_ABI=\d", torch_config),
            *(f"-isystem{folder}" for folder in headers),
            *(f"-include{path}" for path in included),
        ],
        library_dirs=[str(torch / "lib"), str(torch_npu / "lib")],
        libraries=["c10", "torch_cpu", "torch_python", "torch_npu", "dl"],
    )


if __name__ == "__main__":
    # Apart from the wheels' folder, all of which goes into the next wheel.
    options = {"build": {"build_base": "build/ascend"}, "build_ext": {"inplace": True}}
    distribution = Distribution({"ext_modules": [extension()], "options": options})
    distribution.run_command("build_ext")
