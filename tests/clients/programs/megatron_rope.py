"""megatron-core 0.12, the last to take its fused RoPE from Apex. It runs unpatched."""

import harness
import torch
from megatron.core import parallel_state
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.transformer import TransformerConfig


def rotate(shape, cu_seqlens=None):
    config = TransformerConfig(
        num_layers=1, hidden_size=64, num_attention_heads=4, apply_rope_fusion=harness.WITH_APEX
    )
    t, freqs = torch.randn(shape, requires_grad=True), torch.randn(12, 1, 1, 6).repeat(1, 1, 1, 2)
    output = apply_rotary_pos_emb(t, freqs, config, cu_seqlens)
    output.backward(torch.randn(shape))
    return {"output": output.detach(), "gradient": t.grad}


def padded():
    return rotate((12, 3, 4, 16))


def packed():
    return rotate((20, 4, 16), torch.tensor([0, 5, 17, 20], dtype=torch.int32))


harness.start_one_rank()
parallel_state.initialize_model_parallel()
harness.run(padded, packed)
