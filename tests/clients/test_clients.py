"""Published packages, unmodified, give with `apex` what they give without it. Run with `make test-clients`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import apex

ROOT = Path(__file__).parents[2]
INSTALLED = ROOT / "build/clients"


def run_both(program, folder, *first_on_path):
    """Run a program of programs/ with and without apex, side by side, and return the two results."""
    # transformers looks for a distribution named apex, which a checkout lacks.
    (metadata := folder / f"apex-{apex.__version__}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: apex\nVersion: {apex.__version__}\n")
    paths = *first_on_path, INSTALLED / "current", ROOT, ROOT / "shims", ROOT / "tests", folder
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",  # Megatron would compile its own small fusions
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = sys.executable, Path(__file__).parent / "programs" / program
    runs = {
        mode: subprocess.Popen([*command, mode, f"{mode}.pt"], cwd=folder, env=environment)
        for mode in ("with", "without")
    }
    assert [run.wait() for run in runs.values()] == [0, 0]
    ours, theirs = (torch.load(folder / f"{mode}.pt") for mode in runs)
    return {scenario: (ours[scenario], theirs[scenario]) for scenario in ours}


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    return run_both("megatron_gpt.py", tmp_path_factory.mktemp("megatron"))


@pytest.fixture(scope="module")
def megatron_0_12(tmp_path_factory):
    return run_both("megatron_rope.py", tmp_path_factory.mktemp("megatron"), INSTALLED / "megatron-0.12")


@pytest.fixture(scope="module")
def transformers(tmp_path_factory):
    return run_both("transformers_t5.py", tmp_path_factory.mktemp("transformers"))


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    return run_both("deepspeed_step.py", tmp_path_factory.mktemp("deepspeed"))


def assert_agree(pair, tolerance, *keys):
    """In the 2-norm of each tensor or loss, since an element near 0 has no relative precision."""
    for key in keys:
        ours, theirs = (map(torch.as_tensor, tree_leaves(result[key])) for result in pair)
        errors = [(a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)]
        assert torch.stack(errors).max() <= tolerance, key


def assert_ran(pair, *ops):
    assert set(ops) <= set(pair[0]["ops"]) and not pair[1]["ops"]


def assert_learned(pair):
    assert pair[0]["losses"][-1] < 0.9 * pair[0]["losses"][0]


def test_megatron_trains_a_gpt_in_float32(megatron):
    pair = megatron["float32"]
    assert [result["optimizer"] for result in pair] == ["FusedAdam", "AdamW"]
    assert_ran(pair, "norm", "norm_backward", "accumulate_weight_grad", "multi_tensor_adam")
    assert_agree(pair, 1e-5, "losses", "gradients")
    assert_agree(pair, 1e-3, "weights")
    assert_learned(pair)


def test_megatron_trains_a_gpt_in_bfloat16_with_every_fusion(megatron):
    pair = megatron["bfloat16"]
    assert_ran(pair, "norm", "softmax", "softmax_backward", "accumulate_weight_grad", "multi_tensor_adam")
    assert_agree(pair, 5e-3, "losses")
    assert_agree(pair, 4e-2, "gradients")
    assert_learned(pair)


def test_megatron_refuses_rms_norm_beside_any_apex_unless_given_the_final_norm(megatron):
    ours, theirs = pair = megatron["rms_norm"]
    assert "is not supported in FusedLayerNorm" in ours["error"] and theirs["error"] is None
    assert_agree(pair, 1e-5, "losses", "gradients")


def test_the_manuals_snippets_run(megatron):
    assert megatron["snippets"][0]["count"] > 0


def test_megatron_measures_and_clips_gradients(megatron):
    assert_ran(pair := megatron["gradient_norm_and_clipping"], "multi_tensor_l2norm", "multi_tensor_scale")
    assert_agree(pair, 1e-5, "norm", "clipped")


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_megatron_0_12_takes_our_rope(megatron_0_12, layout):
    assert_ran(megatron_0_12[layout], "rope")
    assert_agree(megatron_0_12[layout], 1e-6, "output", "gradient")


def test_trainer_trains_a_t5(transformers):
    pair = transformers["trainer"]
    assert [result["norm"] for result in pair] == ["FusedRMSNorm", "T5LayerNorm"]
    assert_ran(pair, "norm", "norm_backward", "multi_tensor_adam")
    assert_agree(pair, 1e-4, "losses", "weights")
    assert_learned(pair)


@pytest.mark.parametrize("level", ["o1", "o2"])
def test_trainer_trains_a_t5_with_amp(transformers, level):
    assert_ran(pair := transformers[f"trainer_{level}"], "norm", "multi_tensor_scale")
    assert_agree(pair, 2e-3, "losses")
    assert_learned(pair)


def test_pretrained_t5_generates_the_same_tokens(transformers):
    ours, theirs = pair = transformers["generate"]
    assert_ran(pair, "norm")
    assert ours["tokens"] == theirs["tokens"]
    assert ours["text"][0] == "Das Haus ist wunderbar."


@pytest.mark.parametrize(
    ("scenario", "ops"),
    [
        ("bfloat16", []),
        ("bfloat16_fused_adam", ["multi_tensor_adam"]),
        ("zero_fused_adam", ["multi_tensor_adam"]),
    ],
)
def test_deepspeed_trains(deepspeed, scenario, ops):
    assert_ran(pair := deepspeed[scenario], "norm", "norm_backward", *ops)
    assert_agree(pair, 1e-2, "losses", "weights")
    assert_learned(pair)
