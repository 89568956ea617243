"""Further checks for an Ascend NPU, where only hardware can confirm what we read in the vendor's source."""

import os

import torch
from torch import Tensor

from apex import npu
from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm
from apex.transformer.functional import fused_apply_rotary_pos_emb
from apex.transformer.functional.fused_softmax import scaled_masked_softmax

from .comparison import Check, both_directions, largest_error


def describe_software() -> str:
    import torch_npu

    version = torch_npu.npu.utils.get_cann_version() or "of unknown version"
    return f"CANN {version}, TASK_QUEUE_ENABLE={os.environ.get('TASK_QUEUE_ENABLE', '1')}"


def _norm_keeping_output(x: Tensor, bias: Tensor) -> Tensor:
    return fused_layer_norm_affine(x, torch.full_like(bias, 2.0), bias, 256, memory_efficient=True)


def _hidden_rows(scores: Tensor) -> Tensor:
    mask = torch.ones(33, 65, dtype=torch.bool).triu()  # the first query sees no key
    return scaled_masked_softmax(scores, mask.to(scores.device), 0.3)


def _low_scores(scores: Tensor) -> Tensor:
    """Below the -10000 that CANN's operator gives hidden keys."""
    return _hidden_rows(scores - scores.detach() - 49152)


def _rope(width: int, batch_major: bool = False) -> Check:
    angles = torch.linspace(0, 50, 9 * width).view(9, 1, 1, width)
    return both_directions(
        lambda t: fused_apply_rotary_pos_emb(t, angles.to(t.device), batch_major), (7, 3, 5, width)
    )


def _softmax(keys: int) -> Check:
    return both_directions(lambda scores: scaled_masked_softmax(scores, None, 0.5), (2, 3, keys))


def _by_name(device: torch.device, dtype: torch.dtype) -> float:
    x, out = torch.randn(5, 7).to(dtype), torch.empty(5, 7, dtype=dtype, device=device)
    npu.operator("Abs")(x.to(device), out)
    return largest_error([out], [x.double().abs()])


CHECKS: dict[str, Check] = {
    "LayerNorm, from output": both_directions(_norm_keeping_output, (33, 256), (256,)),
    "RMSNorm, no weight": both_directions(lambda x: fused_rms_norm(x, 5), (70, 5)),
    "softmax, hidden rows": both_directions(_hidden_rows, (2, 33, 65)),
    "softmax, low scores": both_directions(_low_scores, (2, 33, 65)),
    "softmax, 4096 keys": _softmax(4096),
    "softmax, 4097 keys": _softmax(4097),
    "RoPE, batch-major": _rope(64, batch_major=True),
    "RoPE, 894 channels": _rope(894),
    "RoPE, 896 channels": _rope(896),
    "apex.npu": _by_name,
}
