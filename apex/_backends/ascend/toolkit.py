"""Where CANN keeps its operators and their headers, in the order in which torch_npu searches."""

import os
import warnings
from pathlib import Path

_CUSTOM_LIBRARY = "op_api/lib/libcust_opapi.so"
_BY_FEATURE = ("ops_infer", "ops_train", "math", "sparse", "fft", "rand")


def _home() -> list[Path]:
    return [Path(home)] if (home := os.environ.get("ASCEND_HOME_PATH")) else []


def _listed_vendors() -> list[Path]:
    folders = [Path(entry) for entry in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":") if entry]
    if (opp := os.environ.get("ASCEND_OPP_PATH")) and os.access(
        config := Path(opp, "vendors/config.ini"), os.R_OK
    ):
        for line in config.read_text().splitlines():
            key, _, names = line.partition("=")
            if key == "load_priority":
                return folders + [config.parent / name for name in names.strip().split(",") if name]
    return folders


def _is_trusted(library: Path) -> bool:
    if not os.access(library, os.R_OK):
        return False
    if library.stat().st_uid in (0, os.getuid()):
        return True
    warnings.warn(f"apex skips {library}, which belongs to neither this user nor root", stacklevel=1)
    return False


def _vendors() -> list[Path]:
    """The packages of custom operators, which take precedence over CANN's own."""
    return [folder for folder in _listed_vendors() if _is_trusted(folder / _CUSTOM_LIBRARY)]


def libraries() -> list[str]:
    """Paths, or names for the dynamic loader to find."""
    return [
        *(str((folder / _CUSTOM_LIBRARY).resolve()) for folder in _vendors()),
        *(path.name for home in _home() for path in sorted(home.glob("lib64/libopapi_*.so"))),
        "libopapi.so",
        *(f"libaclnn_{feature}.so" for feature in _BY_FEATURE),
    ]


def header_folders() -> list[Path]:
    return [folder / "op_api/include" for folder in _vendors()] + [
        home / "include/aclnnop" for home in _home()
    ]
