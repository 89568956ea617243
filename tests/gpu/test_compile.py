"""Every kernel, compiled for GPUs that are not here, with the settings that its launcher picks."""

import contextlib
import importlib
import inspect
import pkgutil
import re

import pytest
import torch
from gpu.absent_gpu import MODELS, absent_gpu, launches
from gpu.test_list_ops import CALLS as LIST_CALLS
from torch import bfloat16, float16, float32

from apex._backends import mla as mla_layout
from apex._backends import triton as backend


def empty(*shape, dtype=bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def norm(width, rms, dtype=bfloat16, weight_dtype=None, rows=8192, saved_output=False, input=None):
    def call():
        x = empty(rows, width, dtype=dtype) if input is None else input
        weight = empty(width, dtype=weight_dtype or dtype)
        bias = None if rms else weight
        y, stats = backend.norm(x, weight, bias, (width,), 1e-5, rms, dtype)
        saved = y if saved_output else x
        backend.norm_backward(
            y, saved, stats, weight, bias, (width,), rms, saved_output, dtype, (True, not rms)
        )

    return call


def bare_norm():
    x = empty(3, 1)
    y, stats = backend.norm(x, None, None, (1,), 0, False, float32)
    backend.norm_backward(y, x, stats, None, None, (1,), False, False, bfloat16, (False, False))


def softmax(keys, masked=False, causal=False, dtype=bfloat16, batch=2, queries=512):
    def call():
        mask = empty(batch, 1, queries, keys, dtype=torch.bool) if masked else None
        y = backend.softmax(empty(batch, 8, queries, keys, dtype=dtype), mask, 0.1, causal)
        backend.softmax_backward(y, y, 0.1, causal)

    return call


def rope(heads, channels, width, cached=False, packed=False, dtype=bfloat16, length=4096):
    def call():
        t = empty(length, *(() if packed else (2,)), heads, channels, dtype=dtype)
        table = empty(length, 1, 1, width, dtype=float32)
        bounds = empty(9, dtype=torch.int32) if packed else None
        for adjoint in (False, True):
            backend.rope(t, table, table if cached else None, bounds, False, adjoint)

    return call


def rope_2d():
    backend.rope_2d(empty(8, 32 * 32, 16, 64), *[empty(1, 32, 1, 32)] * 4, 32, 32, False)


def dense(width, gelu, dtype=bfloat16, rows=4096):
    def call():
        x, weight = empty(rows, 64, dtype=dtype), empty(width, 64, dtype=dtype)
        y, pre_gelu = backend.dense(x, weight, empty(width, dtype=dtype), gelu)
        backend.dense_backward(y, x, weight, pre_gelu, (True, True, True))

    return call


def weight_grad(outs, ins, dtype=bfloat16, rows=4096):
    grad, input = empty(rows, outs, dtype=dtype), empty(rows, ins, dtype=dtype)
    return lambda: backend.accumulate_weight_grad(empty(outs, ins, dtype=float32), grad, input)


def mla(tokens, cache_mode, quant_mode, dtype=bfloat16, heads=128, hidden=7168, nz_wuk=False):
    def like_input(*shape):
        return empty(*shape, dtype=dtype)

    def call():
        a = dict.fromkeys(mla_layout.Arguments._fields)
        weight_dtype = dtype if quant_mode == mla_layout.UNQUANT else torch.int8
        strip = mla_layout.strip_width(weight_dtype)
        for i, name, rows, columns in ((0, "wdqkv", 2112, hidden), (1, "wuq", heads * 192, 1536)):
            a[f"gamma{i}"] = a[f"beta{i}"] = like_input(columns)
            a[name] = empty(1, -(-columns // strip), rows, strip, dtype=weight_dtype)
            if quant_mode != mla_layout.UNQUANT:
                a[f"descale{i}"] = empty(rows, dtype=mla_layout.descale_dtype(dtype, quant_mode))
            if quant_mode == mla_layout.PER_TENSOR_ASYMM:
                a[f"quant_scale{i}"], a[f"quant_offset{i}"] = like_input(1), empty(1, dtype=torch.int8)
                a[f"bias{i}"] = empty(rows, dtype=torch.int32)
        if cache_mode == mla_layout.INT8_NZCACHE:
            a["ctkv_scale"], a["q_nope_scale"] = like_input(1), like_input(heads)
        layouts = mla_layout.cache_layouts(1000, 128, cache_mode, dtype)
        for name, (shape, cache_dtype) in zip(("kv_cache", "kv_cache_rope"), layouts, strict=False):
            a[name] = empty(*shape, dtype=cache_dtype)
        a |= {"input": like_input(tokens, hidden), "gamma2": like_input(512)}
        a |= {"cos": like_input(tokens, 64), "sin": like_input(tokens, 64)}
        a["wuk"] = like_input(heads, 32, 128, 16) if nz_wuk else like_input(heads, 128, 512)
        a["slotmapping"] = empty(tokens, dtype=torch.int32)
        a |= {"cache_mode": cache_mode, "quant_mode": quant_mode, "epsilon": 1e-6}
        backend.mla_preprocess(*a.values())

    return call


# The shapes of common models.
MAIN = {
    **{f"rms-{width}": norm(width, True) for width in (128, 1024, 2048, 4096, 7168, 16384, 32768, 65536)},
    **{f"layer-{width}": norm(width, False) for width in (64, 512, 768, 4096, 5120, 12288, 65536)},
    "rms-4096-output-saved": norm(4096, True, saved_output=True),
    "layer-1000-fp16": norm(1000, False, float16),
    "layer-4096-fp32": norm(4096, False, float32),
    "layer-8192-fp32-weight": norm(8192, False, weight_dtype=float32),
    "rms-heads-of-qkv": norm(128, True, input=empty(4096, 48, 128)[:, :32]),
    **{f"softmax-{keys}": softmax(keys) for keys in (128, 4096, 65536)},
    **{f"softmax-{keys}-masked": softmax(keys, masked=True) for keys in (512, 16384)},
    **{f"softmax-{keys}-causal": softmax(keys, causal=True) for keys in (2048, 8192, 32768)},
    "softmax-2048-fp32": softmax(2048, True, True, float32),
    "rope": rope(32, 128, 128),
    "rope-cached": rope(8, 128, 128, cached=True, dtype=float16),
    "rope-packed": rope(32, 128, 128, packed=True),
    "rope-80": rope(40, 80, 80, cached=True),
    "rope-partial": rope(32, 128, 64),
    "rope-2d": rope_2d,
    "dense-gelu": dense(4096, True),
    "dense-gelu-fp32": dense(3072, True, float32),
    "dense-bias": dense(4096, False),
    "mla-decode": mla(4, 0, 0, float16),
    "mla-batch": mla(128, 1, 2),
    "mla-prefill": mla(1024, 2, 1, nz_wuk=True),
    "mla-unquantised": mla(1024, 3, 3),
    "weight-grad": weight_grad(12288, 4096),
}
OTHER = {
    "layer-output-saved": norm(4096, False, saved_output=True),
    "norm-bare": bare_norm,
    "norm-odd": norm(4095, False),
    "norm-odd-streamed": norm(40001, False, float32),
    "norm-paired-fp32": norm(16384, False, float32),
    "norm-few-rows": norm(4096, False, rows=2),
    "norm-2^31-rows": norm(2, False, rows=2**31),
    "norm-2^31-columns": norm(2**31, False, rows=2),
    "softmax-odd": softmax(197, True, True),
    "softmax-streamed-fp32": softmax(65536, True, True, float32),
    "softmax-2^31-rows": softmax(1, True, True, batch=2**20),
    "softmax-2^31-keys": softmax(2**31, True, True, queries=2),
    "rope-one-head": rope(1, 64, 64),
    "rope-odd": rope(3, 7, 2, packed=True),
    "rope-wide": rope(2, 4096, 2048),
    "rope-2^31-tokens": rope(1, 2, 2, length=2**31),
    "mla-odd": mla(3, 1, 0, heads=3, hidden=10001),
    "dense-odd": dense(1001, True),
    "weight-grad-odd": weight_grad(101, 33, float16),
    "dense-2^31-rows": dense(2, True, rows=2**31),
}
CASES = MAIN | OTHER
# Some bytes rightly come in narrower loads: a row's statistics, a mask's one byte a key, a thread's angles.
NARROW_SHARE = {"_softmax": 0.34, "_rope": 0.4, "_gelu": 0, "_softmax_backward": 0, "_epilogue_backward": 0}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("case", CASES)
def test_compiles_within_the_limits_of(model, case):
    # Triton itself refuses a kernel with too many threads or too much shared memory for the model.
    for launched in launches(CASES[case], model):
        assert 0 < launched.grid[0] < 2**31 and launched.grid[1:] == (1, 1)
        assert not re.search(r"tt\.atomic|inline_asm", launched.kernel.asm["ttir"])


def test_the_cases_reach_every_kernel():
    modules = [f"{backend.__name__}.{module.name}" for module in pkgutil.iter_modules(backend.__path__)]
    sources = [inspect.getsource(importlib.import_module(name)) for name in modules]
    kernels = set(re.findall(r"^@kernel\ndef (\w+)", "".join(sources), re.MULTILINE))
    assert {launched.name for call in (*MAIN.values(), *LIST_CALLS) for launched in launches(call)} == kernels


@pytest.mark.parametrize("case", MAIN)
def test_main_shapes_load_128_bits_and_do_not_spill(case):
    for launched in launches(MAIN[case]):
        assert launched.spilled_bytes() == 0, launched.name
        narrow = 1 - launched.bytes_loaded(128) / launched.bytes_loaded()
        assert narrow <= NARROW_SHARE.get(launched.name, 0.25), launched.name


@pytest.mark.parametrize(("model", "instruction"), [("sm_80", "IMMA"), ("sm_90", "IGMMA")])
def test_int8_products_run_on_the_tensor_cores(model, instruction):
    _, down, _, queries = launches(MAIN["mla-prefill"], model)
    assert instruction in down.sass() and instruction in queries.sass()


@pytest.mark.parametrize(
    "family",
    [
        lambda n: norm(1024, False, rows=16 * 1024 + n),
        lambda n: softmax(256, True, True, batch=n + 1, queries=n + 1),
        lambda n: softmax(2048 - 8 * n, True, True),
        lambda n: rope(8, 64, 64, length=n),
        lambda n: dense(256, True, rows=1024 + n),
        lambda n: mla(1000 + n, 3, 3),
    ],
    ids=["norm", "softmax-queries", "softmax-keys", "rope", "dense", "mla"],
)
def test_a_new_batch_or_length_compiles_nothing(family):
    kernels = [[launched.kernel for launched in launches(family(n))] for n in (1, 2, 15, 16, 17, 48)]
    assert all(later == kernels[0] for later in kernels)


def test_a_repeated_launch_passes_what_the_first_did_on_the_current_stream():
    with absent_gpu("sm_90") as gpu:
        for gpu.stream in (7, 8):
            MAIN["layer-4096"]()
    for first, again in zip(gpu.launches[:3], gpu.launches[3:], strict=True):
        addresses = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in first.arguments)
        assert first.stream == 7
        assert again == first._replace(stream=8, arguments=addresses)


def test_a_repeated_launch_notices_another_dtype_alignment_or_absence():
    weights = empty(64), empty(64, dtype=float16), empty(65)[1:], None
    with absent_gpu("sm_90") as gpu:
        for weight in weights * 2:
            backend.norm(empty(4, 64), weight, None, (64,), 1e-5, True, bfloat16)
    kernels = [launched.kernel for launched in gpu.launches]
    assert len(set(kernels)) == 4 and kernels[:4] == kernels[4:]


def test_a_launch_switches_to_its_device_and_back(monkeypatch):
    @contextlib.contextmanager
    def switch(index):
        before, gpu.device = gpu.device, index
        yield
        gpu.device = before

    monkeypatch.setattr(torch.cuda, "device", switch)
    with absent_gpu("sm_90") as gpu:
        gelu = importlib.import_module("apex._backends.triton.dense")._plan(torch.device("cuda", 1), 2, 8, 8)
        gpu.device = 0
        for _ in range(2):
            gelu(empty(8), empty(8))
    assert [launched.device for launched in gpu.launches] == [1, 1] and gpu.device == 0


def test_cpu_tensors_need_the_interpreter():
    with pytest.raises(RuntimeError, match="cpu tensors, which it takes only with TRITON_INTERPRET=1"):
        backend.softmax(torch.ones(2, 2), None, 1.0, False)
