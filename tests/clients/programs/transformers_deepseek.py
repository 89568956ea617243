"""Prints, as JSON, how far MLA preprocess is from a DeepSeek-V3 attention layer of transformers in each mode."""

# ruff: noqa: E402
import json
import sys

sys.modules["deepspeed"] = None  # installed for another test; it and this transformers import each other

import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

from apex.mla import MlaPreprocess, read_cache

TOKENS, HEADS, HIDDEN = 48, 4, 1024
YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}  # fmt: skip


def centred(scores):
    """Softmax forgets each row's mean."""
    return scores - scores.mean(-1, keepdim=True)


def errors(dtype, interleave, modes):
    config = DeepseekV3Config(
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        rope_interleave=interleave,
        rope_scaling=YARN,
        attn_implementation="eager",
    )
    layer, norm = deepseek.DeepseekV3Attention(config, 0), deepseek.DeepseekV3RMSNorm(HIDDEN)
    for each in norm, layer.q_a_layernorm, layer.kv_a_layernorm:
        each.weight.uniform_(0.5, 1.5)
    x, calibration = torch.randn(2, TOKENS, HIDDEN).to(dtype)
    cos, sin = deepseek.DeepseekV3RotaryEmbedding(config)(x.float(), torch.arange(TOKENS)[None] * 37)
    expected = centred(layer(norm(x.float())[None], (cos, sin), None)[1][0].log())

    names = "q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj"
    for cache_mode, quant_mode in modes:
        module = MlaPreprocess.from_deepseek(
            input_layernorm=norm.weight,
            **{name: getattr(layer, name).weight for name in names},
            calibration=calibration if quant_mode == 0 or cache_mode == 2 else None,
            rope_interleave=interleave,
            dtype=dtype,
            cache_mode=cache_mode,
            quant_mode=quant_mode,
        )
        slots = torch.randperm(256, dtype=torch.int32)[:TOKENS]
        q, cache, q_rope, rope_cache = module(
            x, cos[0].to(dtype), sin[0].to(dtype), *module.allocate_cache(2), slots
        )
        q = q.float() / module.q_nope_scale[:, None] if cache_mode == 2 else q.float()
        q = q if q_rope is None else torch.cat((q, q_rope), 2)
        keys = torch.cat(read_cache(cache, rope_cache, slots, ctkv_scale=module.ctkv_scale), 1).float()
        scores = centred(torch.einsum("qhc,kc->hqk", q, keys) * layer.scaling)
        yield str(dtype), cache_mode, quant_mode, ((scores - expected).norm() / expected.norm()).item()


torch.manual_seed(0)
with torch.no_grad():
    every_mode = [(cache_mode, quant_mode) for cache_mode in range(4) for quant_mode in range(4)]
    print(
        json.dumps(
            [*errors(torch.bfloat16, True, every_mode), *errors(torch.float16, False, every_mode[::3])]
        )
    )
