"""Which back end and instruction set serve a call, and the install check."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from apex import _backends
from apex._backends import cpu, portable
from apex._check import check_install
from apex.normalization import FusedLayerNorm

CPU = torch.device("cpu")


@pytest.fixture
def unselected(monkeypatch):
    monkeypatch.setattr(_backends, "by_device", type(_backends.by_device)())
    monkeypatch.delenv("APEX_BACKEND", raising=False)


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_each_device_has_its_own(unselected):
    assert _backends.by_device[CPU] is cpu
    assert _backends.by_device[torch.device("mps")] is portable


def test_a_back_end_can_be_forced(unselected, monkeypatch):
    monkeypatch.setenv("APEX_BACKEND", "cuda")
    with pytest.raises(ValueError, match="APEX_BACKEND is 'cuda', but must be portable or triton"):
        FusedLayerNorm(4)(torch.ones(4))
    monkeypatch.setenv("APEX_BACKEND", "portable")
    assert _backends.by_device[CPU] is portable


def test_a_missing_back_end_warns_once_and_answers_right(unselected, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(cpu.__name__)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, f"{cpu.__name__}._baseline", None)
    x = torch.randn(3, 8)
    with pytest.warns(UserWarning, match="unfused on cpu.*pip install") as complaints:
        outputs = [FusedLayerNorm(8)(x) for _ in range(2)]
    assert len(complaints) == 1
    torch.testing.assert_close(outputs, [F.layer_norm(x, (8,))] * 2)


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="APEX_CPU_ISA is 'sse', but must be one of baseline, avx2"):
        cpu.library.select("sse")


def test_the_check_passes_and_names_the_capped_instruction_set():
    result = python("-m", "apex", "check", APEX_CPU_ISA="baseline")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "cpu: back end cpu (baseline, " in result.stdout


def test_the_check_finds_a_wrong_kernel(unselected, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "softmax_backward", lambda *args: portable.softmax_backward(*args) * 1.001)
    assert not check_install([CPU])
    failed = [line for line in capsys.readouterr().out.splitlines() if line.endswith("FAILED")]
    assert failed
    assert all("softmax" in line.lower() for line in failed)


def test_import_loads_nothing_heavy():
    script = "import sys, torch; before = set(sys.modules); import apex; print(*set(sys.modules) - before)"
    added = python("-c", script).stdout.split()
    assert "apex.normalization" in added
    assert [name for name in added if not name.startswith("apex")] == []
    assert not [
        name for name in added if name.startswith(tuple(f"apex._backends.{n}" for n in ("triton", "ascend")))
    ]
