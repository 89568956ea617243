"""What the MLA preprocess op and all its back ends agree on: sizes, modes, arguments and layouts."""

from typing import NamedTuple

import torch
from torch import Tensor

LATENT, ROPE, NOPE, Q_RANK = 512, 64, 128, 1536
KV = LATENT + ROPE  # a cache row
DOWN = KV + Q_RANK  # the down projection's columns: latent, key rope, query
HEAD = NOPE + ROPE  # the up projection's columns per head

# A mode's number is its position.
CACHE_MODES = ("kvcache", "krope_ctkv", "int8_nzcache", "nzcache")
KVCACHE, KROPE_CTKV, INT8_NZCACHE, NZCACHE = range(4)
QUANT_MODES = ("per_tensor_quant_asymm", "per_token_quant_symm", "per_token_quant_asymm", "unquant")
PER_TENSOR_ASYMM, PER_TOKEN_SYMM, PER_TOKEN_ASYMM, UNQUANT = range(4)


class Projection(NamedTuple):
    """An RMSNorm, a quantisation and a matrix product."""

    gamma: Tensor
    beta: Tensor
    weight: Tensor
    descale: Tensor | None
    quant_scale: Tensor | None
    quant_offset: Tensor | None
    bias: Tensor | None


class Arguments(NamedTuple):
    """The op's arguments, in its schema's order."""

    input: Tensor
    gamma0: Tensor
    beta0: Tensor
    wdqkv: Tensor
    descale0: Tensor | None
    gamma1: Tensor
    beta1: Tensor
    wuq: Tensor
    descale1: Tensor | None
    gamma2: Tensor
    cos: Tensor
    sin: Tensor
    wuk: Tensor
    kv_cache: Tensor
    kv_cache_rope: Tensor | None
    slotmapping: Tensor
    quant_scale0: Tensor | None
    quant_offset0: Tensor | None
    bias0: Tensor | None
    quant_scale1: Tensor | None
    quant_offset1: Tensor | None
    bias1: Tensor | None
    ctkv_scale: Tensor | None
    q_nope_scale: Tensor | None
    cache_mode: int
    quant_mode: int
    epsilon: float

    @property
    def down(self) -> Projection:
        quantisation = self.descale0, self.quant_scale0, self.quant_offset0, self.bias0
        return Projection(self.gamma0, self.beta0, self.wdqkv, *quantisation)

    @property
    def up(self) -> Projection:
        quantisation = self.descale1, self.quant_scale1, self.quant_offset1, self.bias1
        return Projection(self.gamma1, self.beta1, self.wuq, *quantisation)


def empty_queries(call: Arguments) -> tuple[Tensor, Tensor | None]:
    """The op's outputs, `q_out0` and `q_out1`."""
    tokens, heads = call.input.shape[0], call.wuk.shape[0]
    if call.cache_mode == KVCACHE:
        return call.input.new_empty((tokens, heads, KV)), None
    q_nope = call.input.new_empty((tokens, heads, LATENT), dtype=call.kv_cache.dtype)
    return q_nope, call.input.new_empty((tokens, heads, ROPE))


def strip_width(dtype: torch.dtype) -> int:
    """NZ cuts a matrix into strips of columns, each 32 bytes wide."""
    return 32 // dtype.itemsize


def from_nz(strips: Tensor) -> Tensor:
    """[..., strips, rows, strip width] as [..., rows, columns]."""
    return strips.transpose(-3, -2).flatten(-2)


def descale_dtype(dtype: torch.dtype, quant_mode: int) -> torch.dtype:
    return torch.int64 if dtype is torch.float16 and quant_mode == PER_TENSOR_ASYMM else torch.float32


def decode_descale(descale: Tensor) -> Tensor:
    """An int64 descale holds a float32's bits in its low half."""
    return descale.to(torch.int32).view(torch.float32) if descale.dtype is torch.int64 else descale


def cache_layouts(
    blocks: int, block_size: int, cache_mode: int, dtype: torch.dtype
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of `kv_cache` and, if the mode has one, of `kv_cache_rope`."""
    if cache_mode == KVCACHE:
        return [((blocks, block_size, 1, KV), dtype)]
    if cache_mode == KROPE_CTKV:
        return [((blocks, block_size, 1, LATENT), dtype), ((blocks, block_size, 1, ROPE), dtype)]
    parts = (LATENT, torch.int8 if cache_mode == INT8_NZCACHE else dtype), (ROPE, dtype)
    return [((blocks, n // strip_width(kind), block_size, strip_width(kind)), kind) for n, kind in parts]


def block_size(cache: Tensor, cache_mode: int) -> int:
    return cache.shape[2 if cache_mode >= INT8_NZCACHE else 1]


def by_slot(cache: Tensor, cache_mode: int) -> Tensor:
    """A view of any cache as [blocks, block size, strips, strip width]; an ND row is one strip."""
    return cache.transpose(1, 2) if cache_mode >= INT8_NZCACHE else cache
