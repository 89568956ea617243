"""Compiles the CPU kernels through ninja: one Python module per instruction set.

`python csrc/cpu/build.py [ISA ...] [-jN]` builds them in place, for working in a checkout. CXX, CXXFLAGS and
LDFLAGS are honoured.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import ninja

SOURCES = Path(__file__).resolve().parent
PACKAGE = "apex/_backends/cpu"

_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
ISA_FLAGS = {"baseline": ""}
if platform.machine() == "x86_64":
    ISA_FLAGS |= {"avx2": _AVX2, "avx512": _AVX512, "avx512bf16": f"{_AVX512} -mavx512bf16 -mavx512vnni"}

FLAGS = "-std=c++17 -O2 -fopenmp -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wno-psabi"
_MODULE_FLAGS = "-fPIC -fvisibility=hidden -DPy_LIMITED_API=0x030A0000"


def build(work: Path, root: Path, ninja_arguments: Sequence[str] = ()) -> None:
    """Compile in the folder `work`, and put the modules into the package under `root`."""
    work.mkdir(parents=True, exist_ok=True)
    compiler = os.environ.get("CXX", "c++")
    flags = f"{FLAGS} {_MODULE_FLAGS} {os.environ.get('CXXFLAGS', '')}"
    flags += f" -isystem {shlex.quote(sysconfig.get_paths()['include'])}"
    with open(work / "build.ninja", "w") as file:
        writer = ninja.Writer(file)
        compile_command = f"{compiler} {flags} $isa -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_command, "$out", depfile="$out.d", deps="gcc")
        writer.rule(
            "link", f"{compiler} -shared -fopenmp {os.environ.get('LDFLAGS', '')} $in -o $out", "$out"
        )
        for isa, isa_flags in ISA_FLAGS.items():
            variables = {"isa": f"{isa_flags} -DAPEX_MODULE=_{isa}"}
            objects = {f"{isa}/{source.stem}.o": str(source) for source in sorted(SOURCES.glob("*.cpp"))}
            for name, source in objects.items():
                writer.build(name, "compile", source, variables=variables)
            module = str(root.resolve() / PACKAGE / f"_{isa}.abi3.so")
            writer.build(module, "link", list(objects))
            writer.build(isa, "phony", module)
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", work, *ninja_arguments], check=True)


if __name__ == "__main__":
    build(SOURCES.parents[1] / "build/cpu", SOURCES.parents[1], sys.argv[1:])
