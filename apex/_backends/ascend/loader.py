"""Loads the extension that matches the installed torch and torch_npu, or says how to build it."""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

from . import toolkit, versions


def load_extension() -> ModuleType:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    built = [pair for pair in map(versions.of_extension, names) if pair]
    remedy = f"In apex's source folder, run: {versions.BUILD_COMMAND}"
    if not built:
        raise ImportError(f"this apex was built without its Ascend back end. {remedy}")
    importlib.import_module("torch_npu")  # loads the library that the extension links to
    installed = versions.installed()
    described = "torch {} with torch_npu {}".format
    if installed not in built:
        raise ImportError(
            f"this apex was built for {described(*built[0])}, "
            f"but {described(*installed)} is installed. {remedy}"
        )
    try:
        extension = importlib.import_module(f"{__package__}.{versions.extension_name(*installed)}")
    except ImportError as error:
        raise ImportError(
            f"this apex was built for another build of {described(*installed)}. {remedy}"
        ) from error
    extension._set_operator_libraries(toolkit.libraries())
    return extension


extension = load_extension()
