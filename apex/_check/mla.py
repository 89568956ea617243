"""MLA preprocess against its formula on the CPU."""

from dataclasses import dataclass

import torch

from apex._backends import mla, portable
from apex.mla import MlaPreprocess, read_cache

_TOKENS, _HEADS = 5, 2


def _module(hidden: int, dtype: torch.dtype, cache_mode: int, quant_mode: int) -> MlaPreprocess:
    def weight(rows: int, columns: int) -> torch.Tensor:
        return (torch.rand(rows, columns) - 0.5) * (3 / columns**0.5)

    calibrated = quant_mode == mla.PER_TENSOR_ASYMM or cache_mode == mla.INT8_NZCACHE
    return MlaPreprocess.from_deepseek(
        input_layernorm=torch.rand(hidden) + 0.5,
        q_a_proj=weight(mla.Q_RANK, hidden),
        q_a_layernorm=torch.rand(mla.Q_RANK) + 0.5,
        q_b_proj=weight(_HEADS * mla.HEAD, mla.Q_RANK),
        kv_a_proj_with_mqa=weight(mla.KV, hidden),
        kv_a_layernorm=torch.rand(mla.LATENT) + 0.5,
        kv_b_proj=weight(_HEADS * 256, mla.LATENT),
        calibration=torch.randn(_TOKENS, hidden) if calibrated else None,
        dtype=dtype,
        cache_mode=cache_mode,
        quant_mode=quant_mode,
    )


@dataclass
class _MlaCheck:
    """The error is the worst token's 2-norm: one int8 code that rounds the other way moves all of it."""

    cache_mode: int
    quant_mode: int
    tolerance: float = 0.025

    def __call__(self, device: torch.device, dtype: torch.dtype) -> float | None:
        if dtype is torch.float32:
            return None
        hidden = 7168 if device.type == "npu" and self.quant_mode != mla.UNQUANT else 200  # ATB's, or quick
        module = _module(hidden, dtype, self.cache_mode, self.quant_mode)
        x, angles = torch.randn(_TOKENS, hidden).to(dtype), torch.randn(_TOKENS, mla.ROPE).to(dtype)
        slots = torch.tensor([130, -1, 0, 255, 7], dtype=torch.int32)
        caches = module.allocate_cache(2)
        tensors = x, angles.cos(), angles.sin(), *caches, slots
        names = "input", "cos", "sin", "kv_cache", "kv_cache_rope", "slotmapping"
        weights = dict(module._buffers)

        outputs = module.to(device)(*(None if t is None else t.to(device, copy=True) for t in tensors))
        q_nope, cache, q_rope, rope_cache = (None if output is None else output.cpu() for output in outputs)
        modes = {"cache_mode": self.cache_mode, "quant_mode": self.quant_mode, "epsilon": module.epsilon}
        arguments = weights | dict(zip(names, tensors, strict=True)) | modes
        queries = portable.mla_preprocess(*(arguments[name] for name in mla.Arguments._fields))
        assert cache is not None
        every_slot = torch.arange(256)  # so a stray write is an error too
        ours = q_nope, q_rope, *read_cache(cache, rope_cache, every_slot)
        exact = *queries, *read_cache(*caches, every_slot)
        errors = [
            (a.double() - b).flatten(1).norm(dim=1) / b.double().flatten(1).norm(dim=1).clamp(min=1e-30)
            for a, b in zip(ours, exact, strict=True)
            if a is not None and b is not None
        ]
        return torch.cat(errors).max().item()


CHECKS = {
    "MLA, kvcache": _MlaCheck(mla.KVCACHE, mla.UNQUANT),
    "MLA, krope_ctkv": _MlaCheck(mla.KROPE_CTKV, mla.PER_TENSOR_ASYMM),
    "MLA, int8_nzcache": _MlaCheck(mla.INT8_NZCACHE, mla.PER_TOKEN_SYMM, tolerance=0.03),
    "MLA, nzcache": _MlaCheck(mla.NZCACHE, mla.PER_TOKEN_SYMM),
}
