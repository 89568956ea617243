"""The Ascend wheel, and what a user reads when it does not suit their machine."""

import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from apex import _backends
from apex._backends.ascend import loader, versions
from apex.normalization import FusedRMSNorm
from ascend.support import ROOT, in_new_process, randn

TORCH, TORCH_NPU = versions.installed()


def setup_py(*arguments, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "APEX_TARGET"} | environment
    command = [sys.executable, "setup.py", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_version_names_torch():
    assert setup_py("--version").stdout.split() == [f"0.1+ascend.torch{TORCH}"]


def test_isolated_build_names_the_right_command():
    done = setup_py("--version", PYTHONPATH="")  # hides torch_npu, as pip's isolation does
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "isolated environment" in done.stderr and versions.BUILD_COMMAND in done.stderr


def test_extension_links_to_no_library_of_cann():
    path = _backends.load("ascend").extension.__file__
    needed = subprocess.run(["readelf", "--dynamic", path], capture_output=True, text=True, check=True).stdout
    assert "libtorch_npu.so" in needed
    assert not any(name in needed for name in ("ascendcl", "opapi", "nnopbase", "libatb"))


def test_extension_name():
    assert versions.of_extension(versions.extension_name("2.7.1", "2.7.1.post2")) == ("2.7.1", "2.7.1.post2")


def refuse_extension(name, import_module=importlib.import_module):
    if "._torch_" in name:
        raise ImportError("undefined symbol")
    return import_module(name)


MISMATCHES = {
    "but torch 2.1.0 with torch_npu": (versions, "installed", lambda: ("2.1.0", TORCH_NPU)),
    "with torch_npu 2.1.0.post8 is installed": (versions, "installed", lambda: (TORCH, "2.1.0.post8")),
    "built without its Ascend back end": (pkgutil, "iter_modules", lambda _: []),
    "built for another build of torch": (importlib, "import_module", refuse_extension),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_mismatch_names_the_rebuild_command_and_runs_unfused(message, monkeypatch):
    layer, x = FusedRMSNorm(8).npu(), randn(2, 8)
    expected = layer(x)
    monkeypatch.setattr(_backends, "by_device", type(_backends.by_device)())
    monkeypatch.setattr(_backends, "load", lambda name: loader.load_extension())
    monkeypatch.setattr(*MISMATCHES[message])
    with pytest.warns(UserWarning, match=message) as warned:
        results = layer(x), layer(x)
    assert len(warned) == 1 and versions.BUILD_COMMAND in str(warned[0].message)
    torch.testing.assert_close(results[0].cpu(), expected.cpu())


@pytest.mark.slow
def test_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    assert wheel.name.startswith(f"apex-0.1+ascend.torch{TORCH}-{python}-{python}-linux_")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if "cann" in name]

    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    code = f"""
        assert apex.__file__.startswith({str(site)!r})
        with cann.trace() as trace:
            results = prepare(CASES["FusedRMSNorm"], "npu")()
        assert_matches_cpu("FusedRMSNorm", results)
        assert "aclnnRmsNormGrad" in trace.launches
    """
    in_new_process(code, PYTHONSAFEPATH=1, PYTHONPATH=f"{site}:{os.environ['PYTHONPATH']}")
