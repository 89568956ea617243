"""What the Ascend back end costs the host, on the emulator: tests/cann/run python -m benchmarks.npu_host

Prints the launches per op, and the time per call while CANN does nothing. Neither is a device's speed.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cann
import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from apex import _backends
from apex._ops.dense import dense
from apex.normalization import fused_layer_norm as norms
from apex.transformer.functional import fused_rope as rope
from apex.transformer.functional import fused_softmax as softmax

WIDTH = 64
Layer = Callable[..., Tensor]


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape).to("npu", dtype)


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * weight


def eager_rope(t: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    lower, upper = t.chunk(2, -1)
    return t * cos.to(t.dtype) + torch.cat((-upper, lower), -1) * sin.to(t.dtype)


def eager_rope_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """As Megatron does it unfused: a sync, then one rotation per sequence."""
    parts = t.split((cu_seqlens[1:] - cu_seqlens[:-1]).tolist())
    angles = [freqs[: len(part), 0] for part in parts]
    return torch.cat([eager_rope(part, a.cos(), a.sin()) for part, a in zip(parts, angles, strict=True)])


def eager_rope_2d(t: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    by_row, by_column = t.unflatten(1, (2, 2)).chunk(2, -1)
    halves = eager_rope(by_row, cos[:, :, None], sin[:, :, None]), eager_rope(by_column, cos, sin)
    return torch.cat(halves, -1).flatten(1, 2)


def eager_softmax(x: Tensor, mask: Tensor) -> Tensor:
    """With our result: scaled in float32, and zeros for a row that is hidden in full."""
    return (x.float() * 0.3).masked_fill(mask, -torch.inf).softmax(-1).to(x.dtype).masked_fill(mask, 0)


def layers() -> dict[str, tuple[Layer, Layer, list[Tensor]]]:
    """By name: ours, the same in eager PyTorch, and the arguments that get a gradient."""
    x, t, scores = randn(8, WIDTH), randn(4, 4, 2, WIDTH), randn(2, 2, 8, 8)
    weight, bias, matrix = randn(WIDTH), randn(WIDTH), randn(WIDTH, WIDTH)
    cos, sin, freqs = randn(4, 1, 1, WIDTH), randn(4, 1, 1, WIDTH), randn(4, 1, 1, WIDTH, dtype=torch.float32)
    table, mask = randn(1, 2, 1, WIDTH // 2), randn(2, 1, 8, 8) > 0
    cu_seqlens = torch.tensor([0, 1, 4, 6, 8], dtype=torch.int32).to("npu")
    return {
        "LayerNorm": (
            lambda x, w, b: norms.fused_layer_norm_affine(x, w, b, (WIDTH,)),
            lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b),
            [x, weight, bias],
        ),
        "LayerNorm, `memory_efficient`": (
            lambda x, w, b: norms.fused_layer_norm_affine(x, w, b, (WIDTH,), memory_efficient=True),
            lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b),
            [x, weight, bias],
        ),
        "RMSNorm": (lambda x, w: norms.fused_rms_norm_affine(x, w, (WIDTH,)), eager_rms_norm, [x, weight]),
        "Softmax, no mask": (
            lambda x: softmax.scaled_masked_softmax(x, None, 0.3),
            lambda x: (x.float() * 0.3).softmax(-1).to(x.dtype),
            [scores],
        ),
        "Softmax, mask or causal": (
            lambda x: softmax.scaled_masked_softmax(x, mask, 0.3),
            lambda x: eager_softmax(x, mask),
            [scores],
        ),
        "RoPE, cached": (
            lambda t: rope.fused_apply_rotary_pos_emb_cached(t, cos, sin),
            lambda t: eager_rope(t, cos, sin),
            [t],
        ),
        "RoPE, from angles": (
            lambda t: rope.fused_apply_rotary_pos_emb(t, freqs),
            lambda t: eager_rope(t, freqs.cos(), freqs.sin()),
            [t],
        ),
        "RoPE, thd, 4 sequences": (
            lambda t: rope.fused_apply_rotary_pos_emb_thd(t, cu_seqlens, freqs),
            lambda t: eager_rope_thd(t, cu_seqlens, freqs),
            [randn(8, 2, WIDTH)],
        ),
        "RoPE, 2d": (
            lambda t: rope.fused_apply_rotary_pos_emb_2d(t, 2, 2, table, table, table, table),
            lambda t: eager_rope_2d(t, table, table),
            [t],
        ),
        "Linear and GELU": (
            lambda x, w, b: dense(x, w, b, True),
            lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"),
            [x, matrix, bias],
        ),
    }


def count_launches(layer: Layer, arguments: list[Tensor]) -> str:
    leaves = [argument.detach().requires_grad_() for argument in arguments]
    grad = torch.ones_like(layer(*leaves))
    for _ in range(2):  # the first round builds the constants
        with cann.trace() as forward:
            output = layer(*leaves)
        with cann.trace() as backward:
            torch.autograd.grad(output, leaves, grad)
    return f"{len(forward.launches)} + {len(backward.launches)}"


def launch_rows() -> list[str]:
    """Forward + backward, in bfloat16."""
    return [
        f"| {name} | {count_launches(ours, arguments)} | {count_launches(eager, arguments)} |"
        for name, (ours, eager, arguments) in layers().items()
    ]


def best_microseconds(calls: list[Callable[[], Any]], rounds: int = 25, repeats: int = 500) -> list[float]:
    """Interleaved, and each round until the queue's thread is done too."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            cann.drain()
            best[index] = min(best[index], (time.perf_counter() - start) / repeats * 1e6)
    return best


def host_time_rows() -> list[str]:
    adapters, shape = _backends.load("ascend"), (WIDTH,)
    x, weight, bias = randn(4, 2, WIDTH), randn(WIDTH), randn(WIDTH)
    t, cos, sin = randn(4, 2, 2, WIDTH), randn(4, 1, 1, WIDTH), randn(4, 1, 1, WIDTH)
    calls: dict[str, list[Callable[[], Any]]] = {
        "npu_rms_norm": [
            partial(torch_npu.npu_rms_norm, x, weight, 1e-5),
            partial(adapters.norm, x, weight, None, shape, 1e-5, True, x.dtype),
            partial(norms.fused_rms_norm_affine, x, weight, shape, 1e-5),
        ],
        "native_layer_norm": [
            partial(torch.native_layer_norm, x, shape, weight, bias, 1e-5),
            partial(adapters.norm, x, weight, bias, shape, 1e-5, False, x.dtype),
            partial(norms.fused_layer_norm_affine, x, weight, bias, shape, 1e-5),
        ],
        "npu_rotary_mul": [
            partial(torch_npu.npu_rotary_mul, t, cos, sin),
            partial(adapters.rope, t, cos, sin, None, False, False),
            partial(rope.fused_apply_rotary_pos_emb_cached, t, cos, sin),
        ],
    }
    with cann.no_kernels():
        times = {name: best_microseconds(arms) for name, arms in calls.items()}
    return [f"| `{name}` | {' | '.join(f'{arm:.1f}' for arm in arms)} |" for name, arms in times.items()]


def main() -> None:
    print("| Launches, forward + backward | apex | eager PyTorch |\n|---|---|---|", *launch_rows(), sep="\n")
    queue = os.environ.get("TASK_QUEUE_ENABLE", "1")
    print(f"\n| µs per call, queue {queue} | torch_npu | adapter | public function |\n|---|---|---|---|")
    print(*host_time_rows(), sep="\n")


if __name__ == "__main__":
    main()
