"""What setup.py declares for the GPU wheels."""

import runpy

import pytest
import setuptools


@pytest.fixture
def declared(monkeypatch, pytestconfig):
    def run(**environment):
        for name in ("APEX_TARGET", "ASCEND_HOME_PATH", "MACA_PATH"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        arguments = {}
        monkeypatch.setattr(setuptools, "setup", arguments.update)
        monkeypatch.chdir(pytestconfig.rootpath)
        runpy.run_path("setup.py")
        return arguments["version"], arguments["install_requires"]

    return run


def test_the_cuda_wheel_needs_triton(declared):
    assert declared(APEX_TARGET="cuda") == ("0.1+cuda", ["torch>=2.4", "triton>=3.0"])


@pytest.mark.parametrize("text", ["Version:2.29.2.7\n", "Version: 2.29.2.7.dsv4\nBuild:1.0\n"])
def test_the_metax_wheel_is_named_after_maca_and_leaves_triton_alone(declared, tmp_path, text):
    (tmp_path / "Version.txt").write_text(text)
    assert declared(MACA_PATH=tmp_path) == ("0.1+metax2.29.2.7", ["torch>=2.4"])


def test_the_metax_wheel_is_refused_without_maca(declared, tmp_path):
    with pytest.raises(SystemExit, match=r"Version\.txt gives none\. Set MACA_PATH"):
        declared(APEX_TARGET="metax", MACA_PATH=tmp_path)
