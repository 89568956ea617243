"""A small GPT over bytes, built from apex's layers or, with `fused=False`, from PyTorch's.

From one seed, both get the same weights.
"""

import argparse
from dataclasses import asdict, dataclass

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
class Config:
    layers: int = 4
    width: int = 256
    heads: int = 4
    context: int = 256
    batch: int = 8
    bfloat16: bool = False  # compute under autocast
    sdpa: bool = False  # leave attention to F.scaled_dot_product_attention


def parse_options(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Config]:
    """Parse the command line, with `--device` and an option for each field of `Config`."""
    parser.add_argument("--device", type=torch.device, default="cpu")
    defaults = asdict(Config())
    for name, default in defaults.items():
        if default is False:
            parser.add_argument(f"--{name}", action="store_true")
        else:
            parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    options = parser.parse_args()
    if options.width % (2 * options.heads):
        parser.error("the width must be a multiple of twice the heads")
    return options, Config(**{name: getattr(options, name) for name in defaults})


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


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

    def __init__(self, config: Config, fused: bool) -> None:
        super().__init__()
        norm = FusedLayerNorm if fused else nn.LayerNorm
        linear = FusedDense if fused else nn.Linear
        self.rope = fused_apply_rotary_pos_emb_cached if fused else plain_rope
        self.softmax = scaled_upper_triang_masked_softmax if fused else plain_causal_softmax
        self.heads, self.sdpa, width = config.heads, config.sdpa, config.width
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.mlp = (FusedDenseGeluDense if fused else plain_mlp)(width, 4 * width, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (self.heads, -1)).chunk(3, -1)
        q, k, v = (t.permute(1, 2, 0, 3) for t in (self.rope(q, cos, sin), self.rope(k, cos, sin), v))
        if self.sdpa:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            attended = self.softmax(q @ k.mT, None, q.shape[-1] ** -0.5) @ v
        x = x + self.out(attended.permute(2, 0, 1, 3).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, config: Config, fused: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, config.width)
        self.blocks = nn.ModuleList(Block(config, fused) for _ in range(config.layers))
        self.norm = (FusedLayerNorm if fused else nn.LayerNorm)(config.width)
        self.head = (FusedDense if fused else nn.Linear)(config.width, VOCABULARY)
        channels = config.width // config.heads
        angles = torch.outer(
            torch.arange(config.context), 10000 ** -(torch.arange(0, channels, 2) / channels)
        )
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
    """A model with its optimizer."""

    def __init__(self, config: Config, fused: bool, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model, self.bfloat16 = GPT(config, fused).to(device), config.bfloat16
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
