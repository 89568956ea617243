"""MLA preprocess in four launches, cut wherever a step needs whole rows of the one before.

1. Normalise and quantise the input.
2. The down projection. With few tokens, programs split its depth so that every processor reads weights.
3. Add those parts up, write the caches, and normalise and quantise the query.
4. For each head: the up projection, RoPE and the product with `wuk`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from apex._backends import mla

from .launch import TRITON_VERSION, Gpu, Launch, describe, kernel, planner
from .quantise import (
    PER_TENSOR,
    accumulate,
    choose_quantisation,
    decode,
    encode,
    reciprocal,
    remove_offset,
    to_int8,
    widen_range,
    zero_products,
)
from .rows import load_floats, tile_rows

LATENT, ROPE, NOPE = tl.constexpr(mla.LATENT), tl.constexpr(mla.ROPE), tl.constexpr(mla.NOPE)
Q_RANK, KV = tl.constexpr(mla.Q_RANK), tl.constexpr(mla.KV)
DOWN, HEAD = tl.constexpr(mla.DOWN), tl.constexpr(mla.HEAD)
_COLUMN_BLOCK = tl.constexpr(64)  # divides DOWN and LATENT
_MOST_PARTS = tl.constexpr(4)


@triton.jit
def _rstd(squares: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return reciprocal(tl.sqrt_rn(tl.div_rn(tl.sum(squares, 0), WIDTH * 1.0) + epsilon))


@triton.jit
def _affine(
    x: tl.tensor, gamma_ptr: tl.tensor, beta_ptr: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return x * load_floats(gamma_ptr + column, column < WIDTH) + load_floats(
        beta_ptr + column, column < WIDTH
    )


@kernel
def _mla_quantise_input(
    input_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    quant_scale_ptr: tl.tensor,
    quant_offset_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    token_ptr: tl.tensor,
    epsilon: tl.tensor,
    HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """DEPTH is HIDDEN padded to whole strips. A row of one block is loaded once, as the loops fold away."""
    token = tl.program_id(0).to(tl.int64)
    input_ptr += token * HIDDEN
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = load_floats(input_ptr + column, column < HIDDEN)
        squares += x * x
    rstd = _rstd(squares, epsilon, HIDDEN)

    lowest, highest, nans = 0.0, 0.0, 0.0
    for start in range(0, DEPTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        y = _affine(
            load_floats(input_ptr + column, column < HIDDEN) * rstd, gamma_ptr, beta_ptr, column, HIDDEN
        )
        lowest, highest, nans = widen_range(y, lowest, highest, nans)
    multiplier, offset = choose_quantisation(
        lowest, highest, nans, quant_scale_ptr, quant_offset_ptr, token_ptr + 2 * token, MODE
    )

    for start in range(0, DEPTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        y = _affine(
            load_floats(input_ptr + column, column < HIDDEN) * rstd, gamma_ptr, beta_ptr, column, HIDDEN
        )
        codes = encode(y, multiplier, offset, MODE)
        if MODE == PER_TENSOR and DEPTH > HIDDEN:  # the one mode that would keep the padding's offset
            codes = tl.where(column < HIDDEN, codes, 0)
        tl.store(codes_ptr + token * DEPTH + column, codes, mask=column < DEPTH)


@triton.jit
def _nz_offsets(row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, STRIP: tl.constexpr) -> tl.tensor:
    """Where an NZ matrix keeps these elements."""
    return column // STRIP * (ROWS * STRIP) + row * STRIP + column % STRIP


@kernel
def _mla_down(
    codes_ptr: tl.tensor,
    token_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    products_ptr: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    DEPTH: tl.constexpr,
    STRIP: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """Writes products [parts, tokens, DOWN]; part p takes steps p, p + parts and so on of the depth."""
    program = tl.program_id(0)
    column = program % (DOWN // _COLUMN_BLOCK) * _COLUMN_BLOCK + tl.arange(0, _COLUMN_BLOCK)[None, :]
    program //= DOWN // _COLUMN_BLOCK
    part, token = program % parts, tile_rows(program // parts, tokens, TOKENS).to(tl.int64)
    depth = tl.arange(0, STEP)
    codes_ptr += token * DEPTH + depth[None, :]
    weight_ptr += _nz_offsets(column, depth[:, None], DOWN, STRIP)

    products, weight_sums = zero_products(TOKENS, _COLUMN_BLOCK, MODE), zero_products(1, _COLUMN_BLOCK, MODE)
    for step in range(part, (DEPTH + STEP - 1) // STEP, parts):
        start = step * STEP
        codes = tl.load(
            codes_ptr + start, mask=(token < tokens) & (depth[None, :] < DEPTH - start), other=0.0
        )
        weight = tl.load(
            weight_ptr + start.to(tl.int64) * DOWN, mask=depth[:, None] < DEPTH - start, other=0.0
        )
        products, weight_sums = accumulate(products, weight_sums, codes, weight, MODE)
    products = remove_offset(products, weight_sums, token_ptr + 2 * tl.minimum(token, tokens - 1), MODE)
    tl.store(
        products_ptr + (part.to(tl.int64) * tokens + token) * DOWN + column, products, mask=token < tokens
    )


@triton.jit
def _load_down(
    products_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    descale_ptr: tl.tensor,
    token_ptr: tl.tensor,
    column: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    products = tl.load(products_ptr + column)
    for part in tl.static_range(1, _MOST_PARTS):
        products += tl.load(
            products_ptr + tokens.to(tl.int64) * (part * DOWN) + column, mask=part < parts, other=0
        )
    return decode(products, column, bias_ptr, descale_ptr, token_ptr, DTYPE).to(tl.float32)


@triton.jit
def _rotate(low: tl.tensor, high: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor) -> tl.tensor:
    cos_low, cos_high = tl.load(cos_ptr).to(tl.float32), tl.load(cos_ptr + ROPE // 2).to(tl.float32)
    sin_low, sin_high = tl.load(sin_ptr).to(tl.float32), tl.load(sin_ptr + ROPE // 2).to(tl.float32)
    return low * cos_low - high * sin_low, high * cos_high + low * sin_high


@triton.jit
def _owns_slot(slots_ptr: tl.tensor, token: tl.tensor, tokens: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """Whether the token's slot is in the cache, and no later token has it: two writers would mix rows."""
    slot, rivals = tl.load(slots_ptr + token), tl.zeros((1024,), tl.int32)
    for start in range(token + 1, tokens, 1024):
        later = start + tl.arange(0, 1024)
        rivals += tl.load(slots_ptr + later, mask=later < tokens, other=-1) == slot
    return (slot >= 0) & (slot < capacity) & (tl.sum(rivals, 0) == 0)


@triton.jit
def _column_offsets(
    column: tl.tensor, STRIP: tl.constexpr, STRIP_STRIDE: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    return (column // STRIP).to(tl.int64) * STRIP_STRIDE + (column % STRIP).to(tl.int64) * STRIDE


@kernel
def _mla_write_caches(
    products_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    descale_ptr: tl.tensor,
    gamma1_ptr: tl.tensor,
    beta1_ptr: tl.tensor,
    quant_scale_ptr: tl.tensor,
    quant_offset_ptr: tl.tensor,
    gamma2_ptr: tl.tensor,
    ctkv_scale_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    latent_cache_ptr: tl.tensor,
    rope_cache_ptr: tl.tensor,
    token_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    tokens: tl.tensor,
    parts: tl.tensor,
    capacity: tl.tensor,
    epsilon: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    LATENT_BLOCK_STRIDE: tl.constexpr,
    LATENT_SLOT_STRIDE: tl.constexpr,
    LATENT_STRIP_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    LATENT_STRIP: tl.constexpr,
    ROPE_BLOCK_STRIDE: tl.constexpr,
    ROPE_SLOT_STRIDE: tl.constexpr,
    ROPE_STRIP_STRIDE: tl.constexpr,
    ROPE_STRIDE: tl.constexpr,
    ROPE_STRIP: tl.constexpr,
    ROPE_START: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """A token has two programs: one for the caches, and one that prepares its query."""
    DTYPE: tl.constexpr = cos_ptr.dtype.element_ty
    token = (tl.program_id(0) // 2).to(tl.int64)
    products_ptr += token * DOWN
    down_token_ptr = token_ptr + 2 * token

    if tl.program_id(0) % 2 == 0:
        rank = tl.arange(0, 2048)
        wrapped = KV + rank % Q_RANK
        q = _load_down(products_ptr, bias_ptr, descale_ptr, down_token_ptr, wrapped, tokens, parts, DTYPE)
        q = tl.where(rank < Q_RANK, q, 0.0)
        y = _affine(q * _rstd(q * q, epsilon, Q_RANK), gamma1_ptr, beta1_ptr, rank, Q_RANK)
        lowest, highest, nans = widen_range(y, 0.0, 0.0, 0.0)
        multiplier, offset = choose_quantisation(
            lowest, highest, nans, quant_scale_ptr, quant_offset_ptr, token_ptr + 2 * (tokens + token), MODE
        )
        tl.store(codes_ptr + token * Q_RANK + rank, encode(y, multiplier, offset, MODE), mask=rank < Q_RANK)
    elif _owns_slot(slots_ptr, token, tokens, capacity):
        slot = tl.load(slots_ptr + token).to(tl.int64)
        block, place = slot // BLOCK_SIZE, slot % BLOCK_SIZE
        column, pair = tl.arange(0, LATENT), tl.arange(0, ROPE // 2)
        latent = _load_down(products_ptr, bias_ptr, descale_ptr, down_token_ptr, column, tokens, parts, DTYPE)
        low_column, high_column = LATENT + pair, LATENT + ROPE // 2 + pair
        low = _load_down(
            products_ptr, bias_ptr, descale_ptr, down_token_ptr, low_column, tokens, parts, DTYPE
        )
        high = _load_down(
            products_ptr, bias_ptr, descale_ptr, down_token_ptr, high_column, tokens, parts, DTYPE
        )
        low, high = _rotate(low, high, cos_ptr + token * ROPE + pair, sin_ptr + token * ROPE + pair)

        latent = (
            latent * _rstd(latent * latent, epsilon, LATENT) * tl.load(gamma2_ptr + column).to(tl.float32)
        )
        if ctkv_scale_ptr is not None:
            latent = to_int8(latent * reciprocal(tl.load(ctkv_scale_ptr)))
        latent_row = latent_cache_ptr + block * LATENT_BLOCK_STRIDE + place * LATENT_SLOT_STRIDE
        tl.store(
            latent_row + _column_offsets(column, LATENT_STRIP, LATENT_STRIP_STRIDE, LATENT_STRIDE), latent
        )
        rope_row = rope_cache_ptr + block * ROPE_BLOCK_STRIDE + place * ROPE_SLOT_STRIDE
        pair += ROPE_START
        tl.store(rope_row + _column_offsets(pair, ROPE_STRIP, ROPE_STRIP_STRIDE, ROPE_STRIDE), low)
        tl.store(
            rope_row + _column_offsets(pair + ROPE // 2, ROPE_STRIP, ROPE_STRIP_STRIDE, ROPE_STRIDE), high
        )


@kernel
def _mla_queries(
    codes_ptr: tl.tensor,
    token_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    descale_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    wuk_ptr: tl.tensor,
    q_nope_scale_ptr: tl.tensor,
    q_nope_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    STRIP: tl.constexpr,
    WUK_STRIP: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """Without `q_rope_ptr`, a head's rope part follows its nope part."""
    DTYPE: tl.constexpr = cos_ptr.dtype.element_ty
    token_tiles = tl.cdiv(tokens, TOKENS)
    head = (tl.program_id(0) // token_tiles).to(tl.int64)
    token = tile_rows(tl.program_id(0) % token_tiles, tokens, TOKENS).to(tl.int64)
    inside, token = token < tokens, tl.minimum(token, tokens - 1)
    token_ptr += 2 * (tokens + token)
    nope_column, rope_column = tl.arange(0, NOPE)[None, :], NOPE + tl.arange(0, ROPE)[None, :]
    depth = tl.arange(0, STEP)
    codes_ptr += token * Q_RANK + depth[None, :]
    weight_ptr += head * (HEAD * STRIP)

    nope, nope_sums = zero_products(TOKENS, NOPE, MODE), zero_products(1, NOPE, MODE)
    rope, rope_sums = zero_products(TOKENS, ROPE, MODE), zero_products(1, ROPE, MODE)
    for start in range(0, Q_RANK, STEP):
        codes = tl.load(codes_ptr + start, mask=inside, other=0.0)
        weight = tl.load(weight_ptr + _nz_offsets(nope_column, depth[:, None], HEADS * HEAD, STRIP))
        nope, nope_sums = accumulate(nope, nope_sums, codes, weight, MODE)
        weight = tl.load(weight_ptr + _nz_offsets(rope_column, depth[:, None], HEADS * HEAD, STRIP))
        rope, rope_sums = accumulate(rope, rope_sums, codes, weight, MODE)
        weight_ptr += STEP * HEADS * HEAD
    nope, rope = (
        remove_offset(nope, nope_sums, token_ptr, MODE),
        remove_offset(rope, rope_sums, token_ptr, MODE),
    )
    q_nope = decode(nope, head * HEAD + nope_column, bias_ptr, descale_ptr, token_ptr, DTYPE)
    q_rope = decode(rope, head * HEAD + rope_column, bias_ptr, descale_ptr, token_ptr, DTYPE)

    row, pair = token * HEADS + head, tl.arange(0, ROPE // 2)[None, :]
    if q_rope_ptr is None:
        nope_row = q_nope_ptr + row * KV
        rope_row = nope_row + LATENT
    else:
        nope_row, rope_row = q_nope_ptr + row * LATENT, q_rope_ptr + row * ROPE
    low, high = tl.split(tl.permute(tl.reshape(q_rope.to(tl.float32), (TOKENS, 2, ROPE // 2)), (0, 2, 1)))
    low, high = _rotate(low, high, cos_ptr + token * ROPE + pair, sin_ptr + token * ROPE + pair)
    tl.store(rope_row + pair, low, mask=inside)
    tl.store(rope_row + ROPE // 2 + pair, high, mask=inside)

    column = tl.arange(0, _COLUMN_BLOCK)[None, :]
    wuk_ptr += head * (NOPE * LATENT)
    for start in range(0, LATENT, _COLUMN_BLOCK):
        wuk = tl.load(wuk_ptr + _nz_offsets(tl.arange(0, NOPE)[:, None], start + column, NOPE, WUK_STRIP))
        absorbed = tl.dot(q_nope, wuk).to(DTYPE)
        if q_nope_scale_ptr is not None:
            absorbed = to_int8(absorbed.to(tl.float32) * tl.load(q_nope_scale_ptr + head).to(tl.float32))
        tl.store(nope_row + start + column, absorbed, mask=inside)


def _product_settings(gpu: Gpu, tokens: int, columns: int, weight_dtype: torch.dtype) -> dict[str, Any]:
    """Three sizes of token tile serve every batch, so that decoding seldom meets a new kernel."""
    roomy = gpu.shared_bytes >= 128 * 1024
    tile = 16 if tokens <= 32 else 64 if tokens <= 256 or not roomy else 128
    if gpu.vendor == "cuda" and TRITON_VERSION < (3, 3):
        tile = min(tile, 32)  # from 64 rows it takes Hopper's instructions, and aborts on the queries
    step_bytes = 64 if not roomy else 256 if tile + columns < 128 else 128
    resident = 1 if tile == 128 and columns > 64 else 2  # so that one's epilogue hides behind another's loop
    stages = (gpu.shared_bytes // resident - 8192) // ((tile + columns) * step_bytes)
    return {
        "threads": 256 if tile == 128 else 128,
        "tokens": tokens,
        "STRIP": mla.strip_width(weight_dtype),
        "TOKENS": tile,
        "STEP": step_bytes // weight_dtype.itemsize,
        "num_stages": min(max(stages, 2), 4),
    }


def _cache_settings(name: str, cache: Tensor, cache_mode: int) -> dict[str, int]:
    slots = mla.by_slot(cache, cache_mode)
    strides = zip(("BLOCK_STRIDE", "SLOT_STRIDE", "STRIP_STRIDE", "STRIDE"), slots.stride(), strict=True)
    return {f"{name}_STRIP": slots.shape[3]} | {f"{name}_{field}": stride for field, stride in strides}


@planner
def _plan(
    device: torch.device,
    input_shape: tuple[int, int],
    weight_dtype: torch.dtype,
    wuk_shape: tuple[int, ...],
    caches: tuple[tuple[torch.Size, tuple[int, ...]], ...],
    cache_mode: int,
    quant_mode: int,
    epsilon: float,
) -> tuple[int, int, Launch, Launch, Launch, Launch]:
    gpu, (tokens, hidden), heads = describe(device), input_shape, wuk_shape[0]
    latent_cache, rope_cache = (torch.empty_strided(*layout, device="meta") for layout in caches)
    block_size = mla.block_size(latent_cache, cache_mode)
    down = _product_settings(gpu, tokens, _COLUMN_BLOCK.value, weight_dtype)
    up = _product_settings(gpu, tokens, mla.HEAD, weight_dtype)
    depth = triton.cdiv(hidden, down["STRIP"]) * down["STRIP"]
    down_tiles = triton.cdiv(tokens, down["TOKENS"]) * (mla.DOWN // _COLUMN_BLOCK.value)
    parts = max(1, min(_MOST_PARTS.value, 2 * gpu.processors // down_tiles))
    block = min(triton.next_power_of_2(depth), 8192)
    # Unfused, each multiplication rounds as on the other back ends, and the codes come out the same.
    common: dict[str, Any] = {"MODE": quant_mode, "enable_fp_fusion": False}
    return (
        depth,
        parts,
        Launch(
            _mla_quantise_input,
            device,
            programs=tokens,
            threads=max(128, block // 16),
            epsilon=float(epsilon),
            HIDDEN=hidden,
            DEPTH=depth,
            BLOCK=block,
            **common,
        ),
        Launch(_mla_down, device, programs=down_tiles * parts, parts=parts, DEPTH=depth, **down, **common),
        Launch(
            _mla_write_caches,
            device,
            programs=2 * tokens,
            threads=128,
            tokens=tokens,
            parts=parts,
            capacity=latent_cache.shape[0] * block_size,
            epsilon=float(epsilon),
            BLOCK_SIZE=block_size,
            **_cache_settings("LATENT", latent_cache, cache_mode),
            **_cache_settings("ROPE", rope_cache, cache_mode),
            ROPE_START=mla.LATENT if cache_mode == mla.KVCACHE else 0,
            **common,
        ),
        Launch(
            _mla_queries,
            device,
            programs=triton.cdiv(tokens, up["TOKENS"]) * heads,
            HEADS=heads,
            WUK_STRIP=wuk_shape[-1],  # an ND matrix is one strip
            **up,
            **common,
        ),
    )


def mla_preprocess(*args: Any) -> tuple[Tensor, Tensor | None]:
    given = mla.Arguments(*args)
    latent_cache = given.kv_cache
    rope_cache = latent_cache if given.kv_cache_rope is None else given.kv_cache_rope
    dense: list[Any] = [
        arg.contiguous()
        if isinstance(arg, Tensor) and arg is not latent_cache and arg is not rope_cache
        else arg
        for arg in args
    ]
    call = mla.Arguments(*dense)
    input, weight_dtype, tokens = call.input, call.wdqkv.dtype, call.input.shape[0]
    caches = (latent_cache.shape, latent_cache.stride()), (rope_cache.shape, rope_cache.stride())
    depth, parts, quantise_input, down, write_caches, queries = _plan(
        input.device,
        input.shape,
        weight_dtype,
        call.wuk.shape,
        caches,
        call.cache_mode,
        call.quant_mode,
        call.epsilon,
    )

    codes = input.new_empty(
        (tokens, max(depth, mla.Q_RANK)), dtype=weight_dtype
    )  # for each projection in turn
    per_token = input.new_empty((2, tokens, 2), dtype=torch.float32)  # the scale and offset for each
    quantise_input(input, call.gamma0, call.beta0, call.quant_scale0, call.quant_offset0, codes, per_token)
    product_dtype = torch.float32 if call.quant_mode == mla.UNQUANT else torch.int32
    products = input.new_empty((parts, tokens, mla.DOWN), dtype=product_dtype)
    down(codes, per_token, call.wdqkv, products)
    q_nope, q_rope = mla.empty_queries(call)
    write_caches(
        *(products, call.bias0, call.descale0),
        *(call.gamma1, call.beta1, call.quant_scale1, call.quant_offset1),
        *(call.gamma2, call.ctkv_scale, call.cos, call.sin, call.slotmapping, latent_cache, rope_cache),
        *(per_token, codes),
    )
    queries(
        *(codes, per_token, call.wuq, call.bias1, call.descale1),
        *(call.cos, call.sin, call.wuk, call.q_nope_scale, q_nope, q_rope),
    )
    return q_nope, q_rope
