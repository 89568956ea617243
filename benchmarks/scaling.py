"""How the time and the peak memory of each family grow on the CPU when its data grows tenfold."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from apex.fused_dense import FusedDenseGeluDense
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from apex.transformer.functional import fused_apply_rotary_pos_emb
from apex.transformer.functional.fused_softmax import scaled_upper_triang_masked_softmax

from .case import Call
from .families.mla import HIDDEN, random_module
from .memory import peak_of
from .timing import time_calls


def activations(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-1, 1)


def both_ways(layer: Callable[[Tensor], Tensor], *shape: int) -> Call:
    x, grad = activations(*shape).requires_grad_(), activations(*shape)
    return lambda: torch.autograd.grad(layer(x), x, grad)


def adam(scale: int) -> Call:
    params = [torch.ones(1024, 1024, requires_grad=True) for _ in range(16 * scale)]
    for param in params:
        param.grad = torch.ones_like(param)
    return FusedAdam(params).step


def mla(scale: int) -> Call:
    module, tokens = random_module(32, torch.bfloat16), 1024 * scale
    angles, slots = activations(tokens, 64), torch.arange(tokens, dtype=torch.int32)
    return partial(
        module, activations(tokens, HIDDEN), angles, angles, *module.allocate_cache(8 * scale), slots
    )


# Most start at 64 MB, beyond the caches.
FAMILIES: dict[str, Callable[[int], Call]] = {
    "LayerNorm": lambda n: both_ways(FusedLayerNorm(4096).bfloat16(), 8192 * n, 4096),
    "Softmax": lambda n: both_ways(
        lambda x: scaled_upper_triang_masked_softmax(x, None, 1), 32 * n, 1024, 1024
    ),
    "RoPE": lambda n: both_ways(
        partial(fused_apply_rotary_pos_emb, freqs=torch.randn(8192 * n, 1, 1, 128)), 8192 * n, 1, 32, 128
    ),
    "FusedDenseGeluDense": lambda n: both_ways(
        FusedDenseGeluDense(256, 1024, 256).bfloat16(), 32768 * n, 256
    ),
    "FusedAdam": adam,
    "MlaPreprocess": mla,
}


def main() -> None:
    print("| Family | Time, ms | Tenfold | Ratio | Peak memory, MB | Tenfold |\n|---|--:|--:|--:|--:|--:|")
    for name, prepare in FAMILIES.items():
        calls = {"usual": prepare(1), "tenfold": prepare(10)}
        usual, tenfold = time_calls(calls, torch.device("cpu"), rounds=3).values()
        memory = " | ".join(f"{peak_of(call)[1] / 2**20:.0f}" for call in calls.values())
        print(f"| {name} | {usual * 1e3:.0f} | {tenfold * 1e3:.0f} | {tenfold / usual:.1f} | {memory} |")


if __name__ == "__main__":
    main()
