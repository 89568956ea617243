"""A small GPT over bytes, built from apex's layers or, with `fused=False`, from PyTorch's.

From one seed, both get the same weights.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.contrib.clip_grad import clip_grad_norm_
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from apex.transformer.functional import fused_apply_rotary_pos_emb_cached
from apex.transformer.functional.fused_softmax import scaled_upper_triang_masked_softmax

VOCABULARY = 256


@dataclass
class Size:
    layers: int = 4
    width: int = 256
    heads: int = 4
    context: int = 256


def plain_rope(t: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = t.chunk(2, -1)
    return t * cos.to(t.dtype) + torch.cat((-second, first), -1) * sin.to(t.dtype)


def plain_causal_softmax(scores: Tensor, _: None, scale: float) -> Tensor:
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return (scores * scale).masked_fill(future, -torch.inf).softmax(-1)


def plain_mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU("tanh"), nn.Linear(hidden, outputs))


class Block(nn.Module):
    """Takes and returns [sequence, batch, width]."""

    def __init__(self, size: Size, fused: bool) -> None:
        super().__init__()
        norm = FusedLayerNorm if fused else nn.LayerNorm
        linear = FusedDense if fused else nn.Linear
        self.rope = fused_apply_rotary_pos_emb_cached if fused else plain_rope
        self.softmax = scaled_upper_triang_masked_softmax if fused else plain_causal_softmax
        self.heads, width = size.heads, size.width
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.mlp = (FusedDenseGeluDense if fused else plain_mlp)(width, 4 * width, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (self.heads, -1)).chunk(3, -1)
        q, k, v = (t.permute(1, 2, 0, 3) for t in (self.rope(q, cos, sin), self.rope(k, cos, sin), v))
        attention = self.softmax(q @ k.mT, None, q.shape[-1] ** -0.5)
        x = x + self.out((attention @ v).permute(2, 0, 1, 3).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, size: Size, fused: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.blocks = nn.ModuleList(Block(size, fused) for _ in range(size.layers))
        self.norm = (FusedLayerNorm if fused else nn.LayerNorm)(size.width)
        self.head = (FusedDense if fused else nn.Linear)(size.width, VOCABULARY)
        channels = size.width // size.heads
        angles = torch.outer(torch.arange(size.context), 10000 ** -(torch.arange(0, channels, 2) / channels))
        angles = angles.repeat(1, 2)[:, None, None]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte of `text` [context + 1, batch] from those before it."""
        x = self.embedding(text[:-1])
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), text[1:].flatten())


class Trainer:
    """A model with its optimizer. With `bfloat16`, it computes under autocast."""

    def __init__(self, size: Size, fused: bool, device: torch.device, bfloat16: bool = False) -> None:
        torch.manual_seed(0)
        self.model, self.bfloat16 = GPT(size, fused).to(device), bfloat16
        adam = FusedAdam if fused else torch.optim.AdamW
        self.optimizer = adam(self.model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1)
        self.clip = clip_grad_norm_ if fused else nn.utils.clip_grad_norm_

    def step(self, text: Tensor) -> float:
        with torch.autocast(text.device.type, torch.bfloat16, enabled=self.bfloat16):
            loss = self.model(text)
        loss.backward()
        self.clip(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
