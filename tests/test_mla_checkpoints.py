"""MLA weights on their way in from a DeepSeek layer, and back from storage.

tests/clients/test_deepseek.py compares the result with the layer itself.
"""

import gzip
import io
from pathlib import Path

import pytest
import torch
from mla_reference import assert_tokens_close, problem, split

import apex
from apex.mla import MlaPreprocess, read_cache

STORED = Path(__file__).parent / "stored"


def deepseek_weights(hidden=40, heads=2):
    shapes = {
        "input_layernorm": (hidden,),
        "q_a_proj": (1536, hidden),
        "q_a_layernorm": (1536,),
        "q_b_proj": (heads * 192, 1536),
        "kv_a_proj_with_mqa": (576, hidden),
        "kv_a_layernorm": (512,),
        "kv_b_proj": (heads * 256, 512),
    }
    return {name: torch.rand(shape).sub(0.5).bfloat16() for name, shape in shapes.items()}


@pytest.mark.parametrize("quant_mode", ["per_token_quant_symm", "unquant"])
def test_the_module_shares_no_memory_with_the_layer(quant_mode):
    weights = deepseek_weights()
    module = MlaPreprocess.from_deepseek(**weights, rope_interleave=False, quant_mode=quant_mode)
    addresses = {weight.untyped_storage().data_ptr() for weight in weights.values()}
    assert addresses.isdisjoint(buffer.untyped_storage().data_ptr() for buffer in module.buffers())


def test_a_wrong_weight_is_named():
    weights = deepseek_weights()
    for name, weight in weights.items():
        for wrong in weight[None], weight.to(torch.int8), torch.nn.Linear(1, 1):
            with pytest.raises((RuntimeError, TypeError), match=name):
                MlaPreprocess.from_deepseek(**weights | {name: wrong})


@pytest.mark.parametrize(
    ("modes", "calibration", "message"),
    [
        ({"quant_mode": 0}, None, "is None, but .* needs sample inputs"),
        ({"cache_mode": 2}, None, "is None, but .* needs sample inputs"),
        ({}, torch.ones(3, 40), "is a tensor, but must be None"),
        ({"quant_mode": 0}, torch.ones(3, 41), "has shape"),
        ({"quant_mode": 0}, torch.full((3, 40), torch.nan), "holds NaN"),
    ],
)
def test_wrong_calibration_is_named(modes, calibration, message):
    with pytest.raises(RuntimeError, match=f"calibration {message}"):
        MlaPreprocess.from_deepseek(**deepseek_weights(), calibration=calibration, **modes)


def results(module, x, cos, sin):
    slots = torch.arange(len(x), dtype=torch.int32)
    q, cache, q_rope, rope_cache = module(x, cos, sin, *module.allocate_cache(1), slots)
    return [part for part in (q, q_rope, *read_cache(cache, rope_cache, slots)) if part is not None]


@pytest.mark.parametrize("path", sorted(STORED.glob("mla-*.pt.gz")), ids=lambda path: path.name)
def test_what_each_release_stored_still_loads(path):
    """Never rewrite these files. A release that changes the module adds one: see `store`."""
    entries = torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=False)
    for modes, module, state, inputs, expected in entries:
        rebuilt = MlaPreprocess(**{name: torch.zeros_like(value) for name, value in state.items()}, **modes)
        rebuilt.load_state_dict(state)
        for each in module, rebuilt, MlaPreprocess(**state, **modes):
            for result, stored in zip(results(each, *inputs), expected, strict=True):
                assert_tokens_close(result, stored)


def store():
    """Write this release's file: `python tests/test_mla_checkpoints.py`."""
    entries = []
    for cache_mode, quant_mode, dtype in (
        (2, 0, torch.float16),
        (0, 1, torch.bfloat16),
        (3, 3, torch.bfloat16),
    ):
        case = problem(cache_mode, quant_mode, dtype, tokens=2, heads=1, hidden=40, nz_wuk=cache_mode == 3)
        keywords, inputs = split(case.arguments)
        for name, value in keywords.items():
            if torch.is_tensor(value):  # a short period that no size divides, for the file to compress
                keywords[name] = value.flatten()[torch.arange(value.numel()) % 251].view(value.shape)
        module, modes = MlaPreprocess(**keywords), {"cache_mode": cache_mode, "quant_mode": quant_mode}
        entries.append((modes, module, module.state_dict(), inputs[:3], results(module, *inputs[:3])))
    torch.save(entries, stream := io.BytesIO())
    with open(STORED / f"mla-{apex.__version__}.pt.gz", "xb") as file:
        file.write(gzip.compress(stream.getvalue(), mtime=0))


if __name__ == "__main__":
    store()
