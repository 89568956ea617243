"""What the docs and the example promise of an NPU."""

import runpy
import sys

import cann
import pytest
import test_docs
import torch
from test_example import SCRIPT, SMALL

from ascend.support import ROOT
from benchmarks import npu_host


@pytest.mark.parametrize(
    "page", [page for page in test_docs.PAGES if test_docs.blocks(page, "npu")], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test_docs.run(page, "npu")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the table counts the eager launches of 2.13")
def test_the_table_of_launches_is_current():
    page = (ROOT / "docs/ascend.md").read_text()
    assert [row for row in npu_host.launch_rows() if row not in page] == []


@pytest.mark.parametrize(("options", "tolerance"), [([], 1e-3), (["--bfloat16"], 1e-2)])
def test_the_example_follows_the_loss_curve_of_the_cpu(options, tolerance, monkeypatch, capsys):
    def losses(device):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *SMALL, "--steps=20", f"--device={device}", *options])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:-2]]

    monkeypatch.syspath_prepend(SCRIPT.parent)
    with cann.trace() as trace:
        on_npu = losses("npu")
    assert on_npu == pytest.approx(losses("cpu"), abs=tolerance)
    assert on_npu[-1] < on_npu[0] - 0.5
    fused = "FastLayerNorm", "RotaryPositionEmbedding", "ScaledMaskedSoftmax", "GeluV2", "ApplyAdamWV2"
    assert set(trace.launches) >= {f"aclnn{name}" for name in fused}
