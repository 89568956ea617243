from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from apex.mla import MlaPreprocess, unpack_nz
from benchmarks.case import Case, Settings, read_once

HIDDEN = 7168
SHAPES = [(1, 128), (2, 16), (8, 64), (32, 16), (128, 128), (1024, 32)]  # tokens, heads
FEW_TOKENS = 8  # up to here, the limit is one read of the weights


def rms_norm(x: Tensor, gamma: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gamma


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin


class PlainProjection(nn.Module):
    def __init__(self, weights: dict[str, Tensor], name: str, index: int) -> None:
        super().__init__()
        self.weight = unpack_nz(weights[name])[0].t()
        self.gamma, self.beta, self.descale = (
            weights[f"{key}{index}"] for key in ("gamma", "beta", "descale")
        )

    def forward(self, x: Tensor) -> Tensor:
        y = rms_norm(x, self.gamma) + self.beta
        step = y.abs().amax(-1, keepdim=True) / 127
        codes = (y / step).round().to(torch.int8)
        if codes.is_cuda and len(codes) <= 16:  # which cuBLAS refuses
            codes = nn.functional.pad(codes, (0, 0, 0, 17 - len(codes)))
        return (torch._int_mm(codes, self.weight)[: len(x)] * self.descale * step).to(x.dtype)


class PlainPreprocess(nn.Module):
    """Quant mode 1 and cache mode 1 in plain PyTorch, on weights that are unpacked beforehand."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.down, self.up = PlainProjection(weights, "wdqkv", 0), PlainProjection(weights, "wuq", 1)
        self.gamma2, self.wuk = weights["gamma2"], weights["wuk"]
        if self.wuk.is_cpu and self.wuk.dtype is torch.float16:  # whose bmm is slow on most processors
            self.wuk = self.wuk.float()

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, rope_cache: Tensor, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        latent, key, query = self.down(x).split((512, 64, 1536), 1)
        cache.view(-1, 512)[slots] = rms_norm(latent, self.gamma2).to(x.dtype)
        rope_cache.view(-1, 64)[slots] = rotate(key, cos, sin)
        nope, rope = self.up(query).unflatten(1, (-1, 192)).split((128, 64), 2)
        absorbed = torch.bmm(nope.transpose(0, 1).to(self.wuk), self.wuk).transpose(0, 1).to(x)
        return absorbed, rotate(rope, cos[:, None], sin[:, None])


def random_module(heads: int, dtype: torch.dtype) -> MlaPreprocess:
    weights = {"gamma2": torch.ones(512, dtype=dtype), "wuk": torch.rand(heads, 128, 512, dtype=dtype) - 0.5}
    for index, (name, rows, columns) in enumerate((("wdqkv", 2112, HIDDEN), ("wuq", heads * 192, 1536))):
        weights[name] = torch.randint(-127, 128, (1, columns // 32, rows, 32), dtype=torch.int8)
        weights[f"descale{index}"] = torch.full((rows,), 1 / (74 * columns**0.5))
        weights[f"gamma{index}"] = torch.ones(columns, dtype=dtype)
        weights[f"beta{index}"] = torch.zeros(columns, dtype=dtype)
    return MlaPreprocess(**weights, cache_mode=1, quant_mode=1, epsilon=1e-6)


def cases(settings: Settings) -> Iterator[Case]:
    dtypes = [dtype for dtype in settings.dtypes if dtype.itemsize == 2]
    if not dtypes or settings.variant not in ("plain", "strided", "compiled"):
        return
    for index, (tokens, heads) in enumerate(SHAPES):
        tokens, heads = min(settings.vary(tokens), 1024), min(max(settings.vary(heads), 16), 128)
        dtype = dtypes[(index + settings.seed) % len(dtypes)]
        module = random_module(heads, dtype).to(settings.device)
        weights = module.state_dict()
        plain = PlainPreprocess(weights)
        torch.compiler.reset()
        ours: Callable[..., Any] = module
        peers: dict[str, Callable[..., Any]] = {"eager": plain, **settings.compiled(plain)}
        if settings.variant == "compiled":
            ours, peers = torch.compile(module, dynamic=False, fullgraph=True), settings.compiled(plain)

        x, angles = settings.input((tokens, HIDDEN), dtype), settings.input((tokens, 64), dtype)
        slots = torch.randperm(16 * 128, dtype=torch.int32)[:tokens].to(settings.device)
        arguments = x, angles.cos(), angles.sin(), *module.allocate_cache(16), slots
        matrices = [weights[name] for name in ("wdqkv", "wuq", "wuk")]
        yield Case(
            "MlaPreprocess",
            f"{tokens} tokens, {heads} heads, {str(dtype).removeprefix('torch.')}",
            partial(ours, *arguments),
            {name: partial(peer, *arguments) for name, peer in peers.items()},
            partial(read_once, matrices) if tokens <= FEW_TOKENS else None,
            nbytes=sum(matrix.nbytes for matrix in matrices),
        )
