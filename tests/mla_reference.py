"""Random MLA preprocess problems, the arithmetic of ATB's kernels in float64, and the tolerance between them.

Nothing here comes from apex: the layouts are restated as index formulas.
"""

import dataclasses
import functools

import torch

PER_CALL = ("input", "cos", "sin", "kv_cache", "kv_cache_rope", "slotmapping")


def to_nz(matrices):
    """nz[h, c // c0, r, c % c0] = matrices[h, r, c]"""
    count, rows, columns = matrices.shape
    c0 = 32 // matrices.itemsize
    packed = matrices.new_zeros(count, -(-columns // c0), rows, c0)
    for strip in range(packed.shape[1]):
        part = matrices[:, :, strip * c0 : (strip + 1) * c0]
        packed[:, strip, :, : part.shape[2]] = part
    return packed


def rows_of(cache, cache_mode):
    """A copy of a cache as [slots, columns]."""
    cache = cache.cpu()
    if cache_mode < 2:
        return cache.reshape(-1, cache.shape[3]).clone()
    blocks, strips, size, c0 = cache.shape
    slot, column = torch.arange(blocks * size)[:, None], torch.arange(strips * c0)
    return cache[slot // size, column // c0, slot % size, column % c0]


def i8(values):
    return values.float().half().double().nan_to_num(0).clamp(-128, 127).round()


@dataclasses.dataclass
class Problem:
    arguments: dict
    matrices: dict  # wdqkv and wuq as [out, in], wuk as [heads, 128, 512], descales as numbers

    def on(self, device, **changes):
        """Keywords for one call, with caches of its own."""
        return {
            name: value.to(device, copy=name.startswith("kv_cache")) if torch.is_tensor(value) else value
            for name, value in (self.arguments | changes).items()
        }

    def but(self, **changes):
        return Problem(self.arguments | changes, self.matrices)

    def _norm(self, x, gamma):
        x = x.double()
        return x / (x.square().mean(1, keepdim=True) + self.arguments["epsilon"]).sqrt() * gamma.double()

    def _project(self, x, index, weight):
        a, mode = self.arguments, self.arguments["quant_mode"]
        y = self._norm(x, a[f"gamma{index}"]) + a[f"beta{index}"].double()
        weight = self.matrices[weight].double().t()
        if mode == 3:
            return (y.to(x.dtype).double() @ weight).to(x.dtype)
        if mode == 0:
            codes, scale = i8(y / a[f"quant_scale{index}"].double() + a[f"quant_offset{index}"].double()), 1
        elif mode == 1:
            scale = y.abs().amax(1, keepdim=True) / 127
            codes = i8(y / scale)
        else:
            lowest, highest = y.amin(1, keepdim=True).clamp(max=0), y.amax(1, keepdim=True).clamp(min=0)
            scale = (highest - lowest) / 255
            offset = (-128 - lowest / scale).round().nan_to_num(0)
            codes = i8(y / scale + offset) - offset
        bias = 0 if a[f"bias{index}"] is None else a[f"bias{index}"]
        return ((codes @ weight + bias) * self.matrices[f"descale{index}"].double() * scale).to(x.dtype)

    def _rope(self, x):
        cos, sin = (self.arguments[name].double()[:, None] for name in ("cos", "sin"))
        return (x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin).to(x.dtype)

    @functools.cached_property
    def expected(self):
        """q_out0, its cache's rows and, outside cache mode 0, q_out1 and its cache's rows; a row per token."""
        a, dtype = self.arguments, self.arguments["input"].dtype
        down = self._project(a["input"], 0, "wdqkv")
        q = self._project(down[:, 576:], 1, "wuq").unflatten(1, (-1, 192))
        q_nope = torch.einsum("thd,hdc->thc", q[..., :128].double(), self.matrices["wuk"].double()).to(dtype)
        q_rope, k_rope = self._rope(q[..., 128:]), self._rope(down[:, None, 512:576])[:, 0]
        latent = self._norm(down[:, :512], a["gamma2"])
        if a["cache_mode"] == 2:
            q_nope = i8(q_nope.double() * a["q_nope_scale"].double()[:, None]).to(torch.int8)
            return q_nope, i8(latent / a["ctkv_scale"].double()).to(torch.int8), q_rope, k_rope
        if a["cache_mode"] == 0:
            return torch.cat((q_nope, q_rope), 2), torch.cat((latent.to(dtype), k_rope), 1)
        return q_nope, latent.to(dtype), q_rope, k_rope

    def check(self, outputs, own_kernels=True):
        """Hold a call's four outputs to the tolerance, and the caches' other rows to their old bits."""
        mode, slots = self.arguments["cache_mode"], self.arguments["slotmapping"].long()
        assert len(outputs) == 4
        assert mode != 0 or outputs[2:] == (None, None)
        for index, name in enumerate(("kv_cache", "kv_cache_rope")[: 2 if mode else 1]):
            assert_tokens_close(outputs[2 * index].cpu(), self.expected[2 * index], own_kernels)
            rows, before = rows_of(outputs[2 * index + 1], mode), rows_of(self.arguments[name], mode)
            stored = (slots >= 0) & (slots < len(rows))
            assert_tokens_close(rows[slots[stored]], self.expected[2 * index + 1][stored], own_kernels)
            rows[slots[stored]] = before[slots[stored]]
            assert torch.equal(rows.view(torch.int8), before.view(torch.int8)), f"a stray write to {name}"


def assert_tokens_close(actual, expected, own_kernels=True):
    """One flipped int8 code moves a whole token, so errors are relative L2 norms per token.

    Every token is within 2.5% (int8: 3%). Of 64 or more from our own kernels, nine in ten are within 0.2%.
    """
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    limit = 0.03 if expected.dtype == torch.int8 else 0.025
    actual, expected = actual.flatten(1).double(), expected.flatten(1).double()
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    assert (errors <= limit).all(), f"token {errors.argmax()} is off by {errors.max():.2%}"
    if own_kernels and len(errors) >= 64:
        close = (errors <= 0.002).double().mean()
        assert close >= 0.9, f"only {close:.0%} of the tokens are within 0.2%"


@functools.lru_cache(maxsize=8)
def _codes(rows, columns):
    return torch.randint(
        -128, 128, (rows, columns), dtype=torch.int8, generator=torch.Generator().manual_seed(rows)
    )


@functools.lru_cache(maxsize=4)
def problem(
    cache_mode=0,
    quant_mode=0,
    dtype=torch.bfloat16,
    *,
    tokens=5,
    heads=2,
    hidden=96,
    nz_wuk=False,
    block_size=128,
):
    """Every tensor is random and of a realistic size. Token 1 has slot -1."""
    generator = torch.Generator().manual_seed(1000 * tokens + 16 * heads + 4 * cache_mode + quant_mode)

    def uniform(low, high, *shape):
        return torch.rand(shape, generator=generator) * (high - low) + low

    def like_input(low, high, *shape):
        return uniform(low, high, *shape).to(dtype)

    a = dict.fromkeys(("ctkv_scale", "q_nope_scale", "kv_cache_rope"))
    matrices = {"wuk": like_input(-0.15, 0.15, heads, 128, 512)}
    a["wuk"] = to_nz(matrices["wuk"]) if nz_wuk else matrices["wuk"]
    for index, name, rows, columns in ((0, "wdqkv", 2112, hidden), (1, "wuq", heads * 192, 1536)):
        codes = _codes(rows, columns)
        scales = uniform(0.5, 1.5, rows) / (74 * columns**0.5)
        step = like_input(0.012, 0.02, 1)
        offset = uniform(-30, 30, 1).to(torch.int8)
        bias = uniform(-2000, 2000, rows).int()
        if quant_mode == 0:
            scales, bias = scales * step.float(), bias - offset.int() * codes.sum(1, dtype=torch.int32)
        matrices[name] = (codes * scales[:, None]).to(dtype) if quant_mode == 3 else codes
        matrices[f"descale{index}"] = scales
        as_bits = quant_mode == 0 and dtype == torch.float16
        a |= {
            name: to_nz(matrices[name][None]),
            f"gamma{index}": like_input(0.5, 1.5, columns),
            f"beta{index}": like_input(-0.2, 0.4, columns),
            f"descale{index}": None
            if quant_mode == 3
            else scales.view(torch.int32).long()
            if as_bits
            else scales,
            f"quant_scale{index}": step if quant_mode == 0 else None,
            f"quant_offset{index}": offset if quant_mode == 0 else None,
            f"bias{index}": bias if quant_mode in (0, 2) else None,
        }

    blocks = tokens // block_size + 2
    if cache_mode < 2:
        shapes = [(blocks, block_size, 1, width) for width in ((512, 64) if cache_mode else (576,))]
    else:
        shapes = [(blocks, 32, block_size, 16), (blocks, 4, block_size, 16)]
    a |= {
        name: like_input(-1, 1, *shape)
        for name, shape in zip(("kv_cache", "kv_cache_rope"), shapes, strict=False)
    }
    if cache_mode == 2:
        a["kv_cache"] = uniform(-128, 127, blocks, 16, block_size, 32).to(torch.int8)
        a |= {"ctkv_scale": like_input(0.02, 0.03, 1), "q_nope_scale": like_input(30, 50, heads)}
    slots = torch.randperm(blocks * block_size, generator=generator)[:tokens].int()
    slots[1:2] = -1
    a |= {
        "input": (uniform(-2, 2, tokens, hidden) * uniform(0.2, 3, tokens, 1)).to(dtype),
        "gamma2": like_input(0.5, 1.5, 512),
        "cos": like_input(-1, 1, tokens, 64),
        "sin": like_input(-1, 1, tokens, 64),
        "slotmapping": slots,
    }
    return Problem(a | {"cache_mode": cache_mode, "quant_mode": quant_mode, "epsilon": 1e-6}, matrices)


def split(arguments):
    """The module's keywords, and the arguments of a call to it."""
    return {k: v for k, v in arguments.items() if k not in PER_CALL}, [arguments[name] for name in PER_CALL]
