import torch
from torch import Tensor

from apex.fused_dense import fused_dense_function, fused_dense_gelu_dense_function
from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine
from apex.transformer import functional
from apex.transformer.functional import fused_softmax

from .comparison import both_directions


def _angles(positions: int, width: int, like: Tensor) -> Tensor:
    return torch.linspace(0, 50, positions * width).view(positions, 1, 1, width).to(like.device)


def _masked_softmax(scores: Tensor) -> Tensor:
    mask = (torch.arange(2 * 48 * 96) % 7 < 2).view(2, 1, 48, 96)
    return fused_softmax.scaled_masked_softmax(scores, mask.to(scores.device), 0.5)


def _cached_rope(t: Tensor) -> Tensor:
    angles = _angles(40, 64, t)
    return functional.fused_apply_rotary_pos_emb_cached(t, angles.cos(), angles.sin())


def _packed_rope(t: Tensor) -> Tensor:
    starts = torch.tensor([0, 25, 26, 60], dtype=torch.int32, device=t.device)
    return functional.fused_apply_rotary_pos_emb_thd(t, starts, _angles(34, 64, t))


def _image_rope(t: Tensor) -> Tensor:
    angles = _angles(6, 32, t).transpose(0, 1)
    return functional.fused_apply_rotary_pos_emb_2d(t, 5, 6, *(angles.cos(), angles.sin()) * 2)


CHECKS = {
    "LayerNorm": both_directions(
        lambda x, w, b: fused_layer_norm_affine(x, w, b, 777), (3, 33, 777), (777,), (777,)
    ),
    "RMSNorm": both_directions(lambda x, w: fused_rms_norm_affine(x, w, 1024), (3, 33, 1024), (1024,)),
    "softmax, masked": both_directions(_masked_softmax, (2, 3, 48, 96)),
    "softmax, causal": both_directions(
        lambda scores: fused_softmax.scaled_upper_triang_masked_softmax(scores, None, 0.5), (4, 77, 77)
    ),
    "RoPE": both_directions(
        lambda t: functional.fused_apply_rotary_pos_emb(t, _angles(40, 48, t)), (40, 2, 3, 80)
    ),
    "RoPE, cached": both_directions(_cached_rope, (40, 2, 3, 64)),
    "RoPE, thd": both_directions(_packed_rope, (60, 3, 64)),
    "RoPE, 2d": both_directions(_image_rope, (2, 30, 3, 64)),
    "dense": both_directions(fused_dense_function, (5, 256), (200, 256), (200,)),
    "dense, GELU, dense": both_directions(
        fused_dense_gelu_dense_function, (2, 40, 16), (200, 16), (200,), (48, 200), (48,)
    ),
}
