"""What MLA preprocess does above the back ends: its arguments, errors, module and place in PyTorch."""

import copy
import inspect
import io
from types import SimpleNamespace

import pytest
import torch
from mla_reference import problem, split, to_nz

from apex import _backends
from apex._backends.mla import Arguments
from apex.mla import (
    MlaPreprocess,
    allocate_cache,
    encode_descale,
    mla_preprocess,
    pack_nz,
    read_cache,
    unpack_nz,
)

TORCH_NPU_POSITIONAL = "input gamma0 beta0 wdqkv descale0 gamma1 beta1 wuq descale1 gamma2 cos sin wuk kv_cache kv_cache_rope slotmapping"
TORCH_NPU_KEYWORDS = "quant_scale0 quant_offset0 bias0 quant_scale1 quant_offset1 bias1 ctkv_scale q_nope_scale cache_mode quant_mode"
TENSORS = Arguments._fields[:-3]


def test_the_signature_is_torch_npus():
    parameters = inspect.signature(mla_preprocess).parameters.values()
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == TORCH_NPU_POSITIONAL.split()
    assert [p.name for p in parameters if p.kind == p.KEYWORD_ONLY] == [
        *TORCH_NPU_KEYWORDS.split(),
        "epsilon",
    ]
    assert tuple(a.name for a in torch.ops.apex.mla_preprocess.default._schema.arguments) == Arguments._fields


@pytest.mark.parametrize(
    ("number", "cache_mode", "quant_mode"),
    [
        (0, None, None),
        (0, "kvcache", "per_tensor_quant_asymm"),
        (1, "krope_ctkv", "per_token_quant_symm"),
        (2, "int8_nzcache", "per_token_quant_asymm"),
        (3, "nzcache", "unquant"),
    ],
)
def test_modes_by_name(number, cache_mode, quant_mode):
    case = problem(number, number)
    case.check(mla_preprocess(**case.on("cpu", cache_mode=cache_mode, quant_mode=quant_mode)))


def test_both_modes_default_to_0_and_an_empty_tensor_is_an_absent_one():
    case = problem()
    arguments = case.on("cpu", kv_cache_rope=torch.empty(0), ctkv_scale=torch.empty(0))
    del arguments["cache_mode"], arguments["quant_mode"]
    case.check(mla_preprocess(**arguments))


def test_quant_mode_2_needs_no_bias():
    case = problem(0, 2).but(bias0=None, bias1=None)
    case.check(mla_preprocess(**case.on("cpu")))


def assert_refused(arguments, name, error=RuntimeError, call=mla_preprocess):
    caches = {
        k: v.clone()
        for k, v in arguments.items()
        if k.startswith("kv_cache") and torch.is_tensor(v) and v.is_cpu
    }
    with pytest.raises(error, match=rf"\b{name}\b"):
        call(**arguments)
    assert all(torch.equal(arguments[k], before) for k, before in caches.items())


@pytest.mark.parametrize("call", [mla_preprocess, torch.ops.apex.mla_preprocess], ids=["function", "op"])
@pytest.mark.parametrize("name", TENSORS)
def test_a_wrong_shape_dtype_or_device_is_named(name, call):
    case = problem(2, 0)
    right = case.arguments[name]
    wider = torch.cat((right, right[..., :1]), -1)
    for wrong in wider, right[None], right.flatten()[0], right.double(), right.to(torch.uint8):
        assert_refused(case.on("cpu", **{name: wrong}), name, call=call)
    assert_refused(case.on("meta") | {name: right.clone()}, name, call=call)
    assert_refused(case.on("cpu") | {name: [1.0]}, name, (TypeError, RuntimeError), call)


@pytest.mark.parametrize("cache_mode", range(4))
@pytest.mark.parametrize("quant_mode", range(4))
def test_a_missing_or_ignored_argument_is_named(cache_mode, quant_mode):
    everything = problem(2, 0).arguments
    case = problem(cache_mode, quant_mode)
    for name in TENSORS:
        if case.arguments[name] is None:
            with pytest.raises(
                RuntimeError, match=f"{name} is a tensor, but must be None: .*_mode '.*' would ignore it"
            ):
                mla_preprocess(**case.on("cpu", **{name: everything[name]}))
        elif not (quant_mode == 2 and name.startswith("bias")):
            assert_refused(case.on("cpu", **{name: None}), name, (RuntimeError, TypeError))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_mode": 4}, "cache_mode is 4, but must be 0 to 3 or one of 'kvcache', 'krope_ctkv', 'int8_nzcache', 'nzcache'"),
        ({"quant_mode": "int4"}, "quant_mode is 'int4', but must be 0 to 3 or one of 'per_tensor_quant_asymm'"),
        ({"quant_mode": True}, "quant_mode is True"),
        ({"epsilon": -1.0}, "epsilon is -1.0, but must be finite and not negative"),
        ({"descale0": torch.ones(2112)}, "descale0 has dtype torch.float32, but must be torch.int64"),
        ({"wdqkv": torch.ones(2112, 96, dtype=torch.int8)}, "wdqkv has shape [2112, 96], but must have shape [1, 3, 2112, 32]"),
        ({"cache_mode": 3}, "kv_cache has shape [2, 128, 1, 576], but must have shape [2, 32, 1, 16]"),
        ({"kv_cache": torch.ones(576).half().expand(2, 128, 1, 576)}, "kv_cache is expanded"),
        ({"kv_cache": torch.ones(2, 128, 1, 576).half().requires_grad_()}, "kv_cache requires a gradient"),
    ],
)  # fmt: skip
def test_error_messages(change, message):
    with pytest.raises((RuntimeError, ValueError)) as error:
        mla_preprocess(**problem(dtype=torch.float16).on("cpu") | change)
    assert message in str(error.value)


@pytest.mark.parametrize("cache_mode", [0, 2])
def test_opcheck(cache_mode):
    arguments = problem(cache_mode).on("cpu")
    torch.library.opcheck(
        torch.ops.apex.mla_preprocess.default, [arguments[name] for name in Arguments._fields]
    )


def test_meta():
    q_nope, _, q_rope, _ = mla_preprocess(**problem(2).on("meta"))
    assert (q_nope.shape, q_nope.dtype, q_rope.shape) == ((5, 2, 512), torch.int8, (5, 2, 64))


@pytest.mark.parametrize(("cache_mode", "backend"), [(0, "inductor"), (3, "aot_eager")])
def test_compile_with_any_number_of_tokens(cache_mode, backend):
    torch.compiler.reset()
    case = problem(cache_mode, 1)
    keywords, _ = split(case.arguments)
    compiled = torch.compile(MlaPreprocess(**keywords), fullgraph=True, dynamic=True, backend=backend)
    for tokens in 5, 3:
        case = case.but(
            **{name: case.arguments[name][:tokens].clone() for name in ("input", "cos", "sin", "slotmapping")}
        )
        arguments = split(case.on("cpu"))[1]
        with torch._dynamo.config.patch(error_on_recompile=tokens == 3):
            outputs = compiled(*arguments)
        case.check(outputs)
        assert outputs[1] is arguments[3]
    if backend == "inductor":  # which must undo functionalisation's copy of the cache
        with torch.profiler.profile(profile_memory=True) as profile:
            compiled(*arguments)
        assert arguments[3].nbytes not in {event.self_cpu_memory_usage for event in profile.events()}


def test_export():
    case = problem(1, 0)
    keywords, arguments = split(case.on("cpu"))
    exported = torch.export.export(MlaPreprocess(**keywords), tuple(arguments)).module()
    case.check(exported(*split(case.on("cpu"))[1]))


def test_every_kind_of_derivative_raises():
    arguments = problem(0, 3).on("cpu")
    input = arguments.pop("input")

    def total(input):
        return mla_preprocess(input, **{**arguments, "kv_cache": arguments["kv_cache"].clone()})[0].sum()

    compiled = torch.compile(total, backend="aot_eager", fullgraph=True)(input.clone().requires_grad_())
    for derivative in (
        compiled.backward,
        lambda: torch.func.grad(total)(input),
        lambda: torch.func.jvp(total, (input,), (input,)),
    ):
        with pytest.raises(RuntimeError, match="is for inference and has no derivative"):
            derivative()


def test_the_module_checks_its_weights_when_built():
    keywords, _ = split(problem(2, 0).arguments)
    for name in keywords.keys() & TENSORS:
        assert_refused(keywords | {name: keywords[name][None]}, name, call=MlaPreprocess)


def test_the_module_survives_storing_and_copying():
    case = problem(2, 0, torch.float16)
    module = MlaPreprocess(**split(case.arguments)[0])
    stream = io.BytesIO()
    torch.save(module, stream)
    stream.seek(0)
    rebuilt = MlaPreprocess(**module.state_dict(), cache_mode=2)
    loaded = copy.deepcopy(module).to("meta").to_empty(device="cpu")
    loaded.load_state_dict(module.state_dict())
    for other in torch.load(stream, weights_only=False), copy.deepcopy(module), rebuilt, loaded:
        case.check(other(*split(case.on("cpu"))[1]))
    assert (
        repr(module)
        == "MlaPreprocess(hidden_size=96, heads=2, cache_mode='int8_nzcache', quant_mode='per_tensor_quant_asymm', epsilon=1e-06)"
    )


def test_descales_stay_exact_when_the_dtype_changes():
    case = problem(0, 0, torch.bfloat16)
    module = MlaPreprocess(**split(case.arguments)[0])
    scales, saved = module.descale0, copy.deepcopy(module.state_dict())
    assert torch.equal(module.half().descale0, scales.view(torch.int32).long())
    module.load_state_dict(saved)
    assert torch.equal(module.descale0, scales.view(torch.int32).long())
    assert saved["descale0"].dtype == torch.float32
    assert torch.equal(module.bfloat16().descale0, scales)
    assert torch.equal(module.to(torch.bfloat16).descale0, scales)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_pack_nz(dtype):
    matrices = torch.arange(3 * 5 * 70).reshape(3, 5, 70).remainder(101).to(dtype)
    assert torch.equal(pack_nz(matrices), to_nz(matrices))
    assert torch.equal(pack_nz(matrices[1]), to_nz(matrices[1:2]))
    assert torch.equal(unpack_nz(pack_nz(matrices))[..., :70], matrices)


def test_encode_descale():
    one = torch.ones(1)
    assert encode_descale(one, torch.float16).tolist() == [0x3F800000]
    assert encode_descale(one, torch.float16, "per_token_quant_symm").dtype == torch.float32
    assert encode_descale(one, torch.bfloat16).dtype == torch.float32


def test_read_cache_takes_slots_of_any_shape_and_dequantises():
    kv_cache, rope = allocate_cache(2, cache_mode="int8_nzcache")
    kv_cache[1, 3, 2, 5] = 100
    latent, key = read_cache(kv_cache, rope, torch.tensor([[130, -1]]), ctkv_scale=torch.tensor([0.25]))
    assert (latent.shape, latent.dtype, key.shape) == ((1, 2, 512), torch.bfloat16, (1, 2, 64))
    assert latent[0, 0, 3 * 32 + 5] == latent.sum() == 25
    with pytest.raises(RuntimeError, match=r"slots\[1\] is 256"):
        read_cache(kv_cache, rope, torch.tensor([0, 256]))
    with pytest.raises(RuntimeError, match="kv_cache_rope is None"):
        read_cache(kv_cache, None, torch.tensor([0]))


def test_avx512_without_vnni_takes_the_avx2_kernel(monkeypatch):
    library = _backends.load("cpu.library")
    if "avx2" not in library.supported_isas():
        pytest.skip("needs AVX2")
    monkeypatch.setattr(library, "isa", "avx512")
    monkeypatch.setattr(library, "kernels", SimpleNamespace(has_vnni=lambda: False))
    case = problem(1, 1)
    case.check(mla_preprocess(**case.on("cpu")))
