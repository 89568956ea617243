"""Which tensors each MLA mode takes, and in what shapes and dtypes."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._backends import mla
from apex._ops.checks import check_dtype, check_shape, check_writable, shape_error

DTYPES = (torch.float16, torch.bfloat16)
# Up to here the sum of a row's int8 products, offset included, fits an int32.
_LARGEST_QUANTISED_HIDDEN = 2**16


class _Rule(NamedTuple):
    name: str
    shape: tuple[int, ...] | None  # None if the mode would ignore the tensor
    dtype: torch.dtype
    mode: str  # what decides whether it is needed
    optional: bool = False


def mode_number(name: str, mode: Any, modes: tuple[str, ...]) -> int:
    """A mode given by name or number, as its number; None is 0."""
    if mode is None:
        return 0
    if isinstance(mode, str) and mode in modes:
        return modes.index(mode)
    if isinstance(mode, int) and not isinstance(mode, bool) and 0 <= mode < len(modes):
        return int(mode)
    raise ValueError(f"{name} is {mode!r}, but must be 0 to 3 or one of {', '.join(map(repr, modes))}")


def check_input_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"dtype is {dtype}, but must be the input's: torch.float16 or torch.bfloat16")


def _describe_cache_mode(cache_mode: int) -> str:
    return f"cache_mode {mla.CACHE_MODES[mode_number('cache_mode', cache_mode, mla.CACHE_MODES)]!r}"


@lru_cache(maxsize=64)
def _weight_rules(
    hidden: int, heads: int, dtype: torch.dtype, cache_mode: int, quant_mode: int
) -> list[_Rule]:
    quant = f"quant_mode {mla.QUANT_MODES[mode_number('quant_mode', quant_mode, mla.QUANT_MODES)]!r}"
    cache = _describe_cache_mode(cache_mode)
    quantised, per_tensor = quant_mode != mla.UNQUANT, quant_mode == mla.PER_TENSOR_ASYMM
    biased, int8_cache = per_tensor or quant_mode == mla.PER_TOKEN_ASYMM, cache_mode == mla.INT8_NZCACHE
    weight_dtype, descale_dtype = torch.int8 if quantised else dtype, mla.descale_dtype(dtype, quant_mode)
    width = mla.strip_width(weight_dtype)
    rules = [
        _Rule("gamma2", (mla.LATENT,), dtype, quant),
        _Rule("ctkv_scale", (1,) if int8_cache else None, dtype, cache),
        _Rule("q_nope_scale", (heads,) if int8_cache else None, dtype, cache),
    ]
    projections = ("wdqkv", hidden, mla.DOWN), ("wuq", mla.Q_RANK, heads * mla.HEAD)
    for index, (weight, columns, rows) in enumerate(projections):
        rules += [
            _Rule(f"gamma{index}", (columns,), dtype, quant),
            _Rule(f"beta{index}", (columns,), dtype, quant),
            _Rule(weight, (1, -(-columns // width), rows, width), weight_dtype, quant),
            _Rule(f"descale{index}", (rows,) if quantised else None, descale_dtype, quant),
            _Rule(f"quant_scale{index}", (1,) if per_tensor else None, dtype, quant),
            _Rule(f"quant_offset{index}", (1,) if per_tensor else None, torch.int8, quant),
            _Rule(f"bias{index}", (rows,) if biased else None, torch.int32, quant, optional=not per_tensor),
        ]
    return rules


def _enforce(rules: list[_Rule], tensors: Mapping[str, Any]) -> None:
    for name, shape, dtype, mode, optional in rules:
        tensor = tensors[name]
        if tensor is None:
            if shape is not None and not optional:
                raise RuntimeError(f"{name} is None, but {mode} needs it")
        elif shape is None:
            raise RuntimeError(f"{name} is a tensor, but must be None: {mode} would ignore it")
        elif tensor.dtype is not dtype or tensor.shape != shape:
            check_dtype(name, tensor, dtype)
            check_shape(name, tensor, shape)


def check_weights(
    weights: Mapping[str, Any],
    hidden: int,
    dtype: torch.dtype,
    cache_mode: int,
    quant_mode: int,
    epsilon: float,
) -> None:
    """Check everything that stays the same from call to call."""
    wuk = weights["wuk"]
    if wuk.shape[1:] not in ((mla.NOPE, mla.LATENT), (32, mla.NOPE, 16)) or wuk.shape[0] == 0:
        raise shape_error("wuk", wuk, "be [heads, 128, 512] (ND) or [heads, 32, 128, 16] (NZ)")
    check_dtype("wuk", wuk, dtype)
    heads = wuk.shape[0]
    symbolic = type(hidden) is not int or type(heads) is not int  # and so unhashable
    make_rules = _weight_rules.__wrapped__ if symbolic else _weight_rules
    _enforce(make_rules(hidden, heads, dtype, cache_mode, quant_mode), weights)
    if quant_mode != mla.UNQUANT and hidden > _LARGEST_QUANTISED_HIDDEN:
        raise RuntimeError(f"the hidden size is {hidden}, but int8 weights allow {_LARGEST_QUANTISED_HIDDEN}")
    if not 0 <= epsilon < float("inf"):
        raise ValueError(f"epsilon is {epsilon}, but must be finite and not negative")


def check_caches(kv_cache: Tensor, kv_cache_rope: Tensor | None, cache_mode: int, dtype: torch.dtype) -> None:
    if kv_cache.dim() != 4 or kv_cache.numel() == 0:
        raise shape_error("kv_cache", kv_cache, "have 4 dimensions and at least one slot")
    size, mode = mla.block_size(kv_cache, cache_mode), _describe_cache_mode(cache_mode)
    latent, *rope = mla.cache_layouts(kv_cache.shape[0], size, cache_mode, dtype)
    rope_shape = rope[0][0] if rope else None
    rules = [_Rule("kv_cache", *latent, mode), _Rule("kv_cache_rope", rope_shape, dtype, mode)]
    _enforce(rules, {"kv_cache": kv_cache, "kv_cache_rope": kv_cache_rope})


def _check_writable(name: str, cache: Tensor | None) -> None:
    if cache is None:
        return
    if cache.requires_grad:
        raise RuntimeError(f"{name} requires a gradient, but must not: it is written in place")
    check_writable(name, cache)


def check_call(*args: Any) -> None:
    call = mla.Arguments(*args)
    input = call.input
    check_dtype("input", input, *DTYPES)
    if input.dim() != 2 or input.shape[1] == 0:
        raise shape_error("input", input, "be [tokens, hidden size]")
    (tokens, hidden), dtype = input.shape, input.dtype
    if call.gamma0.shape != (hidden,):
        raise shape_error(
            "input", input, f"be [tokens, hidden size], where gamma0 is {list(call.gamma0.shape)}"
        )
    check_weights(call._asdict(), hidden, dtype, call.cache_mode, call.quant_mode, call.epsilon)
    for name, table in ("cos", call.cos), ("sin", call.sin):
        check_dtype(name, table, dtype)
        check_shape(name, table, (tokens, mla.ROPE))
    check_dtype("slotmapping", call.slotmapping, torch.int32)
    check_shape("slotmapping", call.slotmapping, (tokens,))
    check_caches(call.kv_cache, call.kv_cache_rope, call.cache_mode, dtype)
    _check_writable("kv_cache", call.kv_cache)
    _check_writable("kv_cache_rope", call.kv_cache_rope)


def check_slots(name: str, slots: list[int], kv_cache: Tensor, cache_mode: int) -> None:
    count = kv_cache.shape[0] * mla.block_size(kv_cache, cache_mode)
    if slots and (min(slots) < -1 or max(slots) >= count):
        index = next(index for index, slot in enumerate(slots) if not -1 <= slot < count)
        raise RuntimeError(
            f"{name}[{index}] is {slots[index]}, but must be -1 or a slot from 0 to {count - 1}"
        )
