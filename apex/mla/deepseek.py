"""From a DeepSeek layer's own weights to the op's: reordered, quantised, calibrated and packed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from apex._backends import mla
from apex._backends.portable.mla import absorb, project, rms_norm
from apex._ops.checks import check_float, check_shape, shape_error
from apex._ops.mla_checks import check_input_dtype
from apex.mla.weights import encode_descale, pack_nz

# Keeps a scale and its reciprocal normal numbers in float16.
_SMALLEST_SCALE = 2**-14


def _check(weights: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        if not isinstance(weight, Tensor):
            raise TypeError(f"{name} is {type(weight).__name__}, but must be a tensor: the layer's weight")
        check_float(name, weight.dtype)
    hidden = weights["input_layernorm"].numel()
    for name, shape in (
        ("input_layernorm", (hidden,)),
        ("q_a_proj", (mla.Q_RANK, hidden)),
        ("q_a_layernorm", (mla.Q_RANK,)),
        ("kv_a_proj_with_mqa", (mla.KV, hidden)),
        ("kv_a_layernorm", (mla.LATENT,)),
    ):
        check_shape(name, weights[name], shape)
    q_b, kv_b = weights["q_b_proj"], weights["kv_b_proj"]
    if q_b.shape[1:] != (mla.Q_RANK,) or q_b.shape[0] % mla.HEAD or not q_b.numel():
        raise shape_error("q_b_proj", q_b, "be [heads * 192, 1536]")
    heads = q_b.shape[0] // mla.HEAD
    if kv_b.shape[1:] != (mla.LATENT,) or kv_b.shape[0] % heads or kv_b.shape[0] < heads * mla.NOPE:
        raise shape_error("kv_b_proj", kv_b, f"be [{heads} * (128 + value size), 512]")


def _check_calibration(calibration: Tensor | None, hidden: int, cache_mode: int, quant_mode: int) -> None:
    modes = f"quant_mode {mla.QUANT_MODES[quant_mode]!r} with cache_mode {mla.CACHE_MODES[cache_mode]!r}"
    needed = quant_mode == mla.PER_TENSOR_ASYMM or cache_mode == mla.INT8_NZCACHE
    if calibration is None:
        if needed:
            raise RuntimeError(f"calibration is None, but {modes} needs sample inputs to fix its scales")
    elif not needed:
        raise RuntimeError(f"calibration is a tensor, but must be None: {modes} would ignore it")
    elif calibration.shape[-1:] != (hidden,) or not calibration.numel():
        raise shape_error("calibration", calibration, f"be [at least one token, {hidden}]")
    elif not calibration.is_meta and not calibration.isfinite().all():
        raise RuntimeError("calibration holds NaN or infinity, but must be finite")


def _split_rope_pairs(weight: Tensor, group: int) -> Tensor:
    """In each group of rows, reorder the last 64 from interleaved pairs to two halves."""
    groups = weight.unflatten(0, (-1, group))
    rope = groups[:, -mla.ROPE :]
    return torch.cat((groups[:, : -mla.ROPE], rope[:, 0::2], rope[:, 1::2]), 1).flatten(0, 1)


def _prepare_projection(
    gamma: Tensor, weight: Tensor, sample: Tensor | None, quant_mode: int, epsilon: float
) -> mla.Projection:
    dtype, beta = gamma.dtype, torch.zeros_like(gamma)
    if quant_mode == mla.UNQUANT:
        return mla.Projection(gamma, beta, pack_nz(weight.to(dtype)), None, None, None, None)
    weight = weight.float()
    row_scales = (weight.abs().amax(1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (weight / row_scales[:, None]).round().to(torch.int8)
    if quant_mode != mla.PER_TENSOR_ASYMM or sample is None:
        return mla.Projection(gamma, beta, pack_nz(codes), row_scales, None, None, None)
    normed = rms_norm(sample, gamma, None, epsilon)
    lowest, highest = normed.min().clamp(max=0), normed.max().clamp(min=0)
    scale = ((highest - lowest) / 255).clamp(min=_SMALLEST_SCALE).to(dtype).reshape(1)
    offset = (-128 - lowest / scale.float()).round().clamp(-128, 127).to(torch.int8)
    bias = -offset.int() * codes.sum(1, dtype=torch.int32)  # the op leaves the offset in the product
    descale = encode_descale(row_scales * scale.float(), dtype, quant_mode)
    return mla.Projection(gamma, beta, pack_nz(codes), descale, scale, offset, bias)


def _int8_step(largest: Tensor) -> Tensor:
    return (largest.float() / 127).clamp(min=_SMALLEST_SCALE)


@torch.no_grad()
def prepare_weights(
    weights: Mapping[str, Tensor],
    calibration: Tensor | None,
    rope_interleave: bool,
    dtype: torch.dtype | None,
    cache_mode: int,
    quant_mode: int,
    epsilon: float,
) -> dict[str, Any]:
    """The tensor keywords of `MlaPreprocess`, sharing no memory with `weights`."""
    _check(weights)
    if dtype is None:
        dtype = torch.float16 if weights["q_a_proj"].dtype is torch.float16 else torch.bfloat16
    check_input_dtype(dtype)
    gamma0, gamma1, gamma2 = (
        weights[name].to(dtype, copy=True) for name in ("input_layernorm", "q_a_layernorm", "kv_a_layernorm")
    )
    _check_calibration(calibration, gamma0.numel(), cache_mode, quant_mode)
    kv_a, q_b = weights["kv_a_proj_with_mqa"], weights["q_b_proj"]
    if rope_interleave:
        kv_a, q_b = _split_rope_pairs(kv_a, mla.KV), _split_rope_pairs(q_b, mla.HEAD)
    heads = q_b.shape[0] // mla.HEAD
    wuk = weights["kv_b_proj"].unflatten(0, (heads, -1))[:, : mla.NOPE].to(dtype, copy=True).contiguous()

    sample = None if calibration is None else calibration.reshape(-1, gamma0.numel()).to(gamma0)
    down = _prepare_projection(gamma0, torch.cat((kv_a, weights["q_a_proj"])), sample, quant_mode, epsilon)
    sample = None if sample is None else project(sample, down, quant_mode, epsilon)
    q_sample = None if sample is None else sample[:, mla.KV :]
    up = _prepare_projection(gamma1, q_b, q_sample, quant_mode, epsilon)

    prepared: dict[str, Tensor | None] = {"gamma2": gamma2, "wuk": wuk}
    for index, (weight_name, projection) in enumerate((("wdqkv", down), ("wuq", up))):
        for field, tensor in projection._asdict().items():
            prepared[weight_name if field == "weight" else f"{field}{index}"] = tensor
    if cache_mode == mla.INT8_NZCACHE and sample is not None and q_sample is not None:
        latent = rms_norm(sample[:, : mla.LATENT], gamma2, None, epsilon)
        q = project(q_sample, up, quant_mode, epsilon).unflatten(1, (heads, mla.HEAD))
        q_nope = absorb(q[..., : mla.NOPE], wuk)
        prepared["ctkv_scale"] = _int8_step(latent.abs().max()).reshape(1).to(dtype)
        prepared["q_nope_scale"] = _int8_step(q_nope.abs().amax((0, 2))).reciprocal().to(dtype)
    return prepared
