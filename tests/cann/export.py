"""Generate the sources and headers that make the emulator look like CANN from outside. ninja calls this."""

import collections
import ctypes
import re
import subprocess
import sys
import textwrap
from pathlib import Path

INCLUDE = Path("toolkit/include")
CUSTOM_INCLUDE = Path("toolkit/opp/vendors/emulated/op_api/include")
# The custom library also exports this built-in operator, so that a test can see which library wins.
SHADOWED = "Tanh"
# Operators that the vendor declares in a header that is not named after them.
HEADERS = {
    **{f"{name}s": name.lower() for name in ["Add", "Sub", "Mul", "Div"]},
    **dict.fromkeys(["ClampMin", "ClampMax"], "clamp"),
    **{"FastLayerNorm": "layer_norm", "BatchMatMul": "batch_matmul", "One": "ones"},
    **{"IsFinite": "isfinite", "SearchSorted": "searchsorted"},
}
DESCRIPTORS = [
    "OpExecutor",
    "Tensor",
    "Scalar",
    "ScalarList",
    "IntArray",
    "FloatArray",
    "BoolArray",
    "TensorList",
]


def stubs(*libraries):
    """Print a weak definition of everything that torch_npu imports from CANN: it binds them all on loading."""
    imports = subprocess.run(
        ["nm", "-D", "-u", *libraries], check=True, capture_output=True, text=True
    ).stdout
    print("namespace cann { int unsupported(const char* name); }")
    for name in sorted(set(re.findall(r" U ((?:acl|rt|Hccl|Msprof)[A-Za-z]\w+)", imports))):
        print(f'extern "C" [[gnu::weak]] int {name}() {{ return cann::unsupported("{name}"); }}')


def declaration(name, parameters, custom):
    """Both phases, in the two styles of the vendor's headers: written by hand, and generated for custom operators."""
    phases = {
        f"aclnn{name}GetWorkspaceSize": [*parameters, "uint64_t* workspaceSize", "aclOpExecutor** executor"],
        f"aclnn{name}": [
            "void* workspace",
            "uint64_t workspaceSize",
            "aclOpExecutor* executor",
            "aclrtStream stream",
        ],
    }
    text = ""
    for function, arguments in phases.items():
        if custom:
            listed = ",\n    ".join(re.sub(r"(\*+) ", r" \1", argument) for argument in arguments)
            text += f"/* function: {function}\n * parameters :\n */\n"
            text += f'__attribute__((visibility("default")))\naclnnStatus {function}(\n    {listed});\n\n'
        else:
            line = f"ACLNN_API aclnnStatus {function}({', '.join(arguments)});"
            text += f"/**\n * @brief {function}(...) 的接口。\n */\n"
            text += textwrap.fill(line, 120, subsequent_indent="    ") + "\n\n"
    return text


def write_header(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    guard = f"{path.stem.upper()}_H_"
    path.write_text(f"#ifndef {guard}\n#define {guard}\n\n{body}#endif  // {guard}\n", encoding="utf-8")


def write_headers(definitions):
    types = "".join(f"typedef struct acl{name} acl{name};\n" for name in DESCRIPTORS)
    write_header(
        INCLUDE / "aclnn/acl_meta.h",
        f'#include "acl/acl_base.h"\n\n#define ACLNN_API\ntypedef int32_t aclnnStatus;\n{types}\n',
    )
    headers = collections.defaultdict(str)
    for library, name, parameters in definitions:
        # An in-place operator shares the header of its plain form.
        plain = name.removeprefix("Inplace")
        stem = HEADERS.get(plain) or re.sub(r"(?<!^)(?=[A-Z])", "_", plain).lower()
        folder = CUSTOM_INCLUDE if library == "custom" else INCLUDE / "aclnnop"
        headers[folder / f"aclnn_{stem}.h"] += declaration(name, parameters, library == "custom")
    for stale in [*INCLUDE.glob("aclnnop/*.h"), *CUSTOM_INCLUDE.glob("*.h")]:
        if stale not in headers:
            stale.unlink()
    for path, text in headers.items():
        linked = f'#ifdef __cplusplus\nextern "C" {{\n#endif\n\n{text}#ifdef __cplusplus\n}}\n#endif\n\n'
        write_header(path, f'#include "aclnn/acl_meta.h"\n\n{linked}')


def operators(path):
    """Write the headers and the front libraries' sources from the definitions in the operators' library."""
    for name in ["libascendcl.so", "libnnopbase.so"]:
        ctypes.CDLL(Path(path).with_name(name))
    describe = ctypes.CDLL(path).cann_operators
    describe.restype = ctypes.c_char_p
    rows = [line.split(" ", 2) for line in describe().decode().splitlines()]
    definitions = [
        (library, name, parameters.replace("NULLABLE ", "").split(", ")) for library, name, parameters in rows
    ]
    write_headers(definitions)
    fronts = collections.defaultdict(list, custom=[SHADOWED])
    for library, name, _ in definitions:
        fronts[library].append(name)
        if library != "custom":
            fronts["all"].append(name)
    for library, names in fronts.items():
        exports = "".join(f"EXPORT(aclnn{name}GetWorkspaceSize)\nEXPORT(aclnn{name})\n" for name in names)
        if "NpuFormatCast" in names:
            exports += "EXPORT(aclnnNpuFormatCastCalculateSizeAndFormat)\n"
        Path(f"generated/front_{library}.cpp").write_text(f'#include "runtime/export.h"\n{exports}')


if __name__ == "__main__":
    {"stubs": stubs, "operators": operators}[sys.argv[1]](*sys.argv[2:])
