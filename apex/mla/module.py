from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apex._backends import mla
from apex._ops.checks import check_dtype
from apex._ops.mla_checks import DTYPES, check_weights, mode_number
from apex.mla.cache import allocate_cache
from apex.mla.deepseek import prepare_weights
from apex.mla.functional import Mode, Outputs, given_tensors, mla_preprocess
from apex.mla.weights import encode_descale

_DESCALES = ("descale0", "descale1")


class MlaPreprocess(torch.nn.Module):
    """`mla_preprocess` with its weights and modes bound.

    The weights are buffers under their keywords' names, in the same layouts on every device, so
    `MlaPreprocess(**module.state_dict(), cache_mode=..., quant_mode=...)` rebuilds a module.
    """

    gamma0: Tensor
    wuk: Tensor
    ctkv_scale: Tensor | None
    q_nope_scale: Tensor | None

    def __init__(
        self,
        *,
        gamma0: Tensor,
        beta0: Tensor,
        wdqkv: Tensor,
        descale0: Tensor | None = None,
        gamma1: Tensor,
        beta1: Tensor,
        wuq: Tensor,
        descale1: Tensor | None = None,
        gamma2: Tensor,
        wuk: Tensor,
        quant_scale0: Tensor | None = None,
        quant_offset0: Tensor | None = None,
        bias0: Tensor | None = None,
        quant_scale1: Tensor | None = None,
        quant_offset1: Tensor | None = None,
        bias1: Tensor | None = None,
        ctkv_scale: Tensor | None = None,
        q_nope_scale: Tensor | None = None,
        cache_mode: Mode = 0,
        quant_mode: Mode = 0,
        epsilon: float = 1e-6,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in mla.Arguments._fields[:-3]}
        super().__init__()
        weights = dict(zip(given, given_tensors(given.items()), strict=True))
        cache_mode = mode_number("cache_mode", cache_mode, mla.CACHE_MODES)
        quant_mode = mode_number("quant_mode", quant_mode, mla.QUANT_MODES)
        check_dtype("gamma0", gamma0, *DTYPES)
        check_weights(weights, gamma0.numel(), gamma0.dtype, cache_mode, quant_mode, epsilon)
        self.cache_mode, self.quant_mode = mla.CACHE_MODES[cache_mode], mla.QUANT_MODES[quant_mode]
        self.epsilon = epsilon
        for name, weight in weights.items():
            self.register_buffer(name, None if weight is None else weight.detach().contiguous())

    @classmethod
    def from_deepseek(
        cls,
        *,
        input_layernorm: Tensor,
        q_a_proj: Tensor,
        q_a_layernorm: Tensor,
        q_b_proj: Tensor,
        kv_a_proj_with_mqa: Tensor,
        kv_a_layernorm: Tensor,
        kv_b_proj: Tensor,
        calibration: Tensor | None = None,
        rope_interleave: bool = True,
        dtype: torch.dtype | None = None,
        cache_mode: Mode = 0,
        quant_mode: Mode = "per_token_quant_symm",
        epsilon: float = 1e-6,
    ) -> "MlaPreprocess":
        """Build the module from the `weight` tensors of a DeepSeek-V2 or V3 layer, named as there.

        Args:
            calibration: typical inputs, [..., hidden size]. Quant mode 0 and cache mode 2 need them to fix
                their scales, and clip whatever later exceeds their range.
            rope_interleave: whether the weights pair neighbouring RoPE channels, as DeepSeek's do.
            dtype: of the inputs to come. By default `q_a_proj`'s if that has 16 bits, else bfloat16.
        """
        weights = {
            "input_layernorm": input_layernorm,
            "q_a_proj": q_a_proj,
            "q_a_layernorm": q_a_layernorm,
            "q_b_proj": q_b_proj,
            "kv_a_proj_with_mqa": kv_a_proj_with_mqa,
            "kv_a_layernorm": kv_a_layernorm,
            "kv_b_proj": kv_b_proj,
        }
        cache_mode = mode_number("cache_mode", cache_mode, mla.CACHE_MODES)
        quant_mode = mode_number("quant_mode", quant_mode, mla.QUANT_MODES)
        prepared = prepare_weights(
            weights, calibration, rope_interleave, dtype, cache_mode, quant_mode, epsilon
        )
        return cls(**prepared, cache_mode=cache_mode, quant_mode=quant_mode, epsilon=epsilon)

    def allocate_cache(self, blocks: int, block_size: int = 128) -> tuple[Tensor, Tensor | None]:
        """Zeroed `(kv_cache, kv_cache_rope)` of this module's cache mode, dtype and device."""
        dtype, device = self.gamma0.dtype, self.gamma0.device
        return allocate_cache(blocks, block_size, cache_mode=self.cache_mode, dtype=dtype, device=device)

    def forward(
        self,
        input: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_cache: Tensor,
        kv_cache_rope: Tensor | None,
        slotmapping: Tensor,
    ) -> Outputs:
        weights: dict[str, Any] = self._buffers
        return mla_preprocess(
            input=input,
            cos=cos,
            sin=sin,
            kv_cache=kv_cache,
            kv_cache_rope=kv_cache_rope,
            slotmapping=slotmapping,
            cache_mode=self.cache_mode,
            quant_mode=self.quant_mode,
            epsilon=self.epsilon,
            **weights,
        )

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.gamma0.numel()}, heads={self.wuk.shape[0]}, cache_mode={self.cache_mode!r}, "
            f"quant_mode={self.quant_mode!r}, epsilon={self.epsilon}"
        )

    def _encode(self, descale: Tensor) -> Tensor:
        return encode_descale(mla.decode_descale(descale), self.gamma0.dtype, self.quant_mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MlaPreprocess":
        """Keep the descales exact through `half()` and its kin, in the encoding of the new dtype."""
        descales = {name: descale for name in _DESCALES if (descale := self._buffers[name]) is not None}
        super()._apply(fn, recurse)
        for name, before in descales.items():
            after = getattr(self, name)
            self._buffers[name] = self._encode(
                after if after.dtype is before.dtype else before.to(after.device)
            )
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Re-encode descales that were saved for the other dtype: `copy_` would convert their bits."""
        assigned = args[0].get("assign_to_params_buffers", False)
        for name in _DESCALES:
            if not assigned and isinstance(state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = self._encode(state_dict[prefix + name])
        super()._load_from_state_dict(state_dict, prefix, *args)
