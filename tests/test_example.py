"""The example, run as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "examples/train_gpt.py"
SMALL = ["--layers=2", "--width=32", "--heads=2", "--context=16", "--batch=4"]


def train(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *SMALL, *arguments], capture_output=True, text=True)


def test_both_models_learn_alike():
    lines = train("--steps=30").stdout.splitlines()
    fused, plain = zip(*(map(float, line.split()[1:]) for line in lines[1:-2]), strict=True)
    assert fused == pytest.approx(plain, abs=1e-3)
    assert fused[-1] < fused[0] - 1
    assert all("tokens/s" in line for line in lines[-2:])


def test_a_text_shorter_than_the_context_is_refused(tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    assert (
        "the text has 10 bytes, but needs more than the context of 16" in train(tmp_path / "short.txt").stderr
    )
