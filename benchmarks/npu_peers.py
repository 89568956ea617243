"""torch_npu's own fused ops, as further peers on an NPU. Its LayerNorm is already the eager one."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Peers = dict[str, Callable[[Tensor], Tensor]]


def rms_norm(weight: Tensor, eps: float) -> Peers:
    if weight.device.type != "npu":
        return {}
    return {"torch_npu": lambda x: torch.ops.npu.npu_rms_norm(x, weight, eps)[0]}


def rope(device: torch.device, tables: dict[str, Tensor]) -> Peers:
    """`tables` holds `cos_` and `sin_`; or `freqs`, with `positions` if the sequences are packed."""

    def cached(t: Tensor, cos_: Tensor, sin_: Tensor) -> Tensor:
        return torch.ops.npu.npu_rotary_mul(t, cos_.to(t.dtype), sin_.to(t.dtype))

    def from_angles(t: Tensor, freqs: Tensor, positions: Tensor | None = None) -> Tensor:
        if positions is not None:
            return from_angles(t.unsqueeze(1), freqs[positions]).squeeze(1)
        return cached(t, freqs.cos(), freqs.sin())

    peer = partial(from_angles, **tables) if "freqs" in tables else partial(cached, **tables)
    return {"torch_npu": peer} if device.type == "npu" else {}


def softmax(mask: Tensor, scale: float) -> Peers:
    """It takes only multiples of 32, and is a graph operator, which the emulator does not have."""
    fits = all(size % 32 == 0 and size <= 4096 for size in mask.shape[-2:])
    if mask.device.type != "npu" or not fits or "CANN_EMULATED" in os.environ:
        return {}
    mask = mask.view(-1, 1, *mask.shape[-2:])
    return {"torch_npu": lambda scores: torch.ops.npu.npu_scaled_masked_softmax(scores, mask, scale, False)}
