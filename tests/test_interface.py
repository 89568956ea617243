"""The names, signatures, attributes and stored forms that programs written for Apex rely on."""

import copy
import importlib
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from layer_cases import APPLICATIONS, CASES, MODULES, Call, mask_func
from torch import nn

import apex
from apex.contrib.layer_norm import FastLayerNorm
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction, manual_rms_norm
from apex.transformer import enums, layers
from apex.transformer.functional import FusedScaleMaskSoftmax, GenericFusedScaleMaskSoftmax

STORED = Path(__file__).parent / "stored"


def signatures(module_name, names=None):
    """A line per public callable that the module defines, without annotations."""
    module, lines = importlib.import_module(module_name), []
    for name, value in sorted(vars(module).items()):
        defined_here = getattr(value, "__module__", None) == module_name and not name.startswith("_")
        if name in names if names else defined_here:
            is_function_class = isinstance(value, type) and issubclass(value, torch.autograd.Function)
            parameters = inspect.signature(value.forward if is_function_class else value).parameters
            bare = [p.replace(annotation=p.empty) for p in parameters.values()]
            lines.append(f"{name}{inspect.Signature(bare)}\n")
    return "".join(lines)


def test_norm_signatures():
    assert_expected_inline(
        signatures("apex.normalization.fused_layer_norm"),
        """\
FusedLayerNorm(normalized_shape, eps=1e-05, elementwise_affine=True, memory_efficient=False, *, device=None, dtype=None)
FusedLayerNormAffineFunction(ctx, input, weight, bias, normalized_shape, eps, memory_efficient=False)
FusedLayerNormAffineMixedDtypesFunction(ctx, input, weight, bias, normalized_shape, eps, memory_efficient=False)
FusedLayerNormFunction(ctx, input, normalized_shape, eps, memory_efficient=False)
FusedRMSNorm(normalized_shape, eps=1e-05, elementwise_affine=True, memory_efficient=False, *, device=None, dtype=None)
FusedRMSNormAffineFunction(ctx, input, weight, normalized_shape, eps, memory_efficient=False)
FusedRMSNormAffineMixedDtypesFunction(ctx, input, weight, normalized_shape, eps, memory_efficient=False)
FusedRMSNormFunction(ctx, input, normalized_shape, eps, memory_efficient=False)
MixedFusedLayerNorm(normalized_shape, eps=1e-05, *, memory_efficient=False, device=None, dtype=None, **kwargs)
MixedFusedRMSNorm(normalized_shape, eps=1e-05, *, memory_efficient=False, device=None, dtype=None, **kwargs)
fused_layer_norm(input, normalized_shape, eps=1e-06, memory_efficient=False)
fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-06, memory_efficient=False)
fused_rms_norm(input, normalized_shape, eps=1e-06, memory_efficient=False)
fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-06, memory_efficient=False)
manual_rms_norm(input, normalized_shape, weight, eps)
mixed_dtype_fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-06, memory_efficient=False)
mixed_dtype_fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-06, memory_efficient=False)
""",
    )
    fast = signatures(
        "apex.contrib.layer_norm.layer_norm", ["FastLayerNorm", "FastLayerNormFN", "_fast_layer_norm"]
    )
    assert_expected_inline(
        fast,
        """\
FastLayerNorm(hidden_size, eps=1e-05, memory_efficient=False, *, device=None, dtype=None)
FastLayerNormFN(ctx, x, gamma, beta, epsilon, memory_efficient=False)
_fast_layer_norm(x, weight, bias, epsilon, memory_efficient=False)
""",
    )
    assert_expected_inline(
        signatures("apex.transformer.layers.layer_norm"),
        """\
FastLayerNorm(hidden_size, eps=1e-05, *, sequence_parallel_enabled=False, **options)
FusedLayerNorm(normalized_shape, eps=1e-05, elementwise_affine=True, *, sequence_parallel_enabled=False, **options)
MixedFusedLayerNorm(normalized_shape, eps=1e-05, *, sequence_parallel_enabled=False, **options)
""",
    )


def test_softmax_signatures():
    assert_expected_inline(
        signatures("apex.transformer.functional.fused_softmax"),
        """\
FusedScaleMaskSoftmax(input_in_fp16, input_in_bf16, attn_mask_type, scaled_masked_softmax_fusion, mask_func, softmax_in_fp32, scale)
GenericFusedScaleMaskSoftmax(input_in_fp16, input_in_bf16, scaled_masked_softmax_fusion, mask_func, softmax_in_fp32, scale)
GenericScaledMaskedSoftmax(ctx, inputs, mask, scale)
ScaledMaskedSoftmax(ctx, inputs, mask, scale)
ScaledSoftmax(ctx, inputs, scale)
ScaledUpperTriangMaskedSoftmax(ctx, inputs, scale)
generic_scaled_masked_softmax(inputs, mask, scale)
scaled_masked_softmax(inputs, mask, scale)
scaled_upper_triang_masked_softmax(inputs, _, scale)
""",
    )


def test_rope_signatures():
    assert_expected_inline(
        signatures("apex.transformer.functional.fused_rope"),
        """\
FusedRoPE2DFunc(ctx, t, img_h, img_w, cos_h, sin_h, cos_w, sin_w)
FusedRoPECachedFunc(ctx, t, cos_, sin_, transpose_output_memory=False)
FusedRoPEFunc(ctx, t, freqs, transpose_output_memory=False)
FusedRoPETHDFunc(ctx, t, cu_seqlens, freqs)
fused_apply_rotary_pos_emb(t, freqs, transpose_output_memory=False)
fused_apply_rotary_pos_emb_2d(t, img_h, img_w, cos_h, sin_h, cos_w, sin_w)
fused_apply_rotary_pos_emb_cached(t, cos_, sin_, transpose_output_memory=False)
fused_apply_rotary_pos_emb_thd(t, cu_seqlens, freqs)
""",
    )


def test_dense_signatures():
    assert_expected_inline(
        signatures("apex.fused_dense.fused_dense"),
        """\
DenseNoBiasFunc(ctx, input, weight)
FusedDense(in_features, out_features, bias=True, *, device=None, dtype=None)
FusedDenseFunc(ctx, input, weight, bias)
FusedDenseGeluDense(in_features, intermediate_features, out_features, bias=True, *, device=None, dtype=None)
FusedDenseGeluDenseFunc(ctx, input, weight1, bias1, weight2, bias2)
dense_no_bias_function(input, weight)
fused_dense_function(input, weight, bias)
fused_dense_gelu_dense_function(input, weight1, bias1, weight2, bias2)
""",
    )


def test_what_each_package_exports():
    lines = []
    for name in (
        "normalization",
        "contrib.layer_norm",
        "fused_dense",
        "transformer.functional",
        "transformer.layers",
    ):
        package = importlib.import_module(f"apex.{name}")
        lines.append(f"{name}: {' '.join(n for n in package.__all__ if callable(getattr(package, n)))}\n")
    assert_expected_inline(
        "".join(lines),
        """\
normalization: FusedLayerNorm FusedRMSNorm MixedFusedLayerNorm MixedFusedRMSNorm
contrib.layer_norm: FastLayerNorm
fused_dense: DenseNoBiasFunc FusedDense FusedDenseFunc FusedDenseGeluDense FusedDenseGeluDenseFunc dense_no_bias_function fused_dense_function fused_dense_gelu_dense_function
transformer.functional: FusedScaleMaskSoftmax GenericFusedScaleMaskSoftmax fused_apply_rotary_pos_emb fused_apply_rotary_pos_emb_2d fused_apply_rotary_pos_emb_cached fused_apply_rotary_pos_emb_thd
transformer.layers: FastLayerNorm FusedLayerNorm MixedFusedLayerNorm
""",
    )


def test_enums():
    kinds = enums.AttnMaskType, enums.AttnType, enums.LayerType, enums.ModelType
    assert_expected_inline(
        "".join(f"{member!r}\n" for kind in kinds for member in kind),
        """\
<AttnMaskType.padding: 1>
<AttnMaskType.causal: 2>
<AttnType.self_attn: 1>
<AttnType.cross_attn: 2>
<LayerType.encoder: 1>
<LayerType.decoder: 2>
<ModelType.encoder_or_decoder: 1>
<ModelType.encoder_and_decoder: 2>
""",
    )
    assert (apex.transformer.AttnMaskType, apex.transformer.AttnType, apex.transformer.LayerType) == kinds[:3]


def test_a_bare_import_reaches_the_layers_and_loads_nothing_heavy():
    code = """
import sys, apex
apex.normalization.FusedLayerNorm(4), apex.fused_dense.FusedDense, apex.transformer.functional
heavy = "torch._dynamo", "torch.distributed.tensor", "sympy", "triton", "apex._backends.cpu"
print(*(name for name in heavy if name in sys.modules))
"""
    root = Path(apex.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split() == []


@pytest.mark.parametrize(
    "name",
    [
        "apex.contrib.nccl_allocator",
        "apex.contrib.optimizers",
        "apex.contrib.xentropy",
        "apex.parallel",
        "apex.transformer.pipeline_parallel",
        "fused_adam_cuda",
        "xentropy_cuda",
    ],
)
def test_what_is_not_implemented_is_absent(name):
    """Clients pick their code path by what imports."""
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)


def constructed():
    return [
        FusedLayerNorm(4),
        FusedLayerNorm([2, 4], 1e-3, False, True),
        FusedRMSNorm((4,)),
        FusedRMSNorm(np.int64(4), elementwise_affine=False),
        MixedFusedLayerNorm(4, memory_efficient=True),
        MixedFusedRMSNorm(4, 1e-6, sequence_parallel=True),
        FastLayerNorm(4),
        layers.FusedLayerNorm(4, sequence_parallel_enabled=True),
        FusedDense(4, 3),
        FusedDense(4, 3, bias=False),
        FusedDenseGeluDense(4, 5, 3),
        FusedScaleMaskSoftmax(True, False, enums.AttnMaskType.causal, True, None, True, 0.5),
        GenericFusedScaleMaskSoftmax(False, False, False, None, False, None),
    ]


def test_reprs_attributes_and_state_dict_keys():
    def describe(module):
        attributes = {k: v for k, v in vars(module).items() if k not in vars(nn.Module())}
        state = {key: list(tensor.shape) for key, tensor in module.state_dict().items()}
        return f"{module}\n  {attributes}\n  {state}\n"

    assert_expected_inline(
        "".join(map(describe, constructed())),
        """\
FusedLayerNorm(torch.Size([4]), eps=1e-05, elementwise_affine=True)
  {'normalized_shape': torch.Size([4]), 'eps': 1e-05, 'elementwise_affine': True, 'memory_efficient': False}
  {'weight': [4], 'bias': [4]}
FusedLayerNorm(torch.Size([2, 4]), eps=0.001, elementwise_affine=False)
  {'normalized_shape': torch.Size([2, 4]), 'eps': 0.001, 'elementwise_affine': False, 'memory_efficient': True}
  {}
FusedRMSNorm(torch.Size([4]), eps=1e-05, elementwise_affine=True)
  {'normalized_shape': torch.Size([4]), 'eps': 1e-05, 'elementwise_affine': True, 'memory_efficient': False}
  {'weight': [4]}
FusedRMSNorm(torch.Size([4]), eps=1e-05, elementwise_affine=False)
  {'normalized_shape': torch.Size([4]), 'eps': 1e-05, 'elementwise_affine': False, 'memory_efficient': False}
  {}
MixedFusedLayerNorm(torch.Size([4]), eps=1e-05, elementwise_affine=True)
  {'normalized_shape': torch.Size([4]), 'eps': 1e-05, 'elementwise_affine': True, 'memory_efficient': True}
  {'weight': [4], 'bias': [4]}
MixedFusedRMSNorm(torch.Size([4]), eps=1e-06, elementwise_affine=True)
  {'normalized_shape': torch.Size([4]), 'eps': 1e-06, 'elementwise_affine': True, 'memory_efficient': False}
  {'weight': [4]}
FastLayerNorm(4, eps=1e-05)
  {'epsilon': 1e-05, 'memory_efficient': False}
  {'weight': [4], 'bias': [4]}
FusedLayerNorm(torch.Size([4]), eps=1e-05, elementwise_affine=True)
  {'normalized_shape': torch.Size([4]), 'eps': 1e-05, 'elementwise_affine': True, 'memory_efficient': False, 'sequence_parallel_enabled': True}
  {'weight': [4], 'bias': [4]}
FusedDense(in_features=4, out_features=3, bias=True)
  {'in_features': 4, 'out_features': 3}
  {'weight': [3, 4], 'bias': [3]}
FusedDense(in_features=4, out_features=3, bias=False)
  {'in_features': 4, 'out_features': 3, 'bias': None}
  {'weight': [3, 4]}
FusedDenseGeluDense(in_features=4, intermediate_features=5, out_features=3, bias=True)
  {'in_features': 4, 'intermediate_features': 5, 'out_features': 3}
  {'weight1': [5, 4], 'bias1': [5], 'weight2': [3, 5], 'bias2': [3]}
FusedScaleMaskSoftmax()
  {'input_in_fp16': True, 'input_in_bf16': False, 'input_in_float16': True, 'attn_mask_type': <AttnMaskType.causal: 2>, 'scaled_masked_softmax_fusion': True, 'mask_func': None, 'softmax_in_fp32': True, 'scale': 0.5}
  {}
GenericFusedScaleMaskSoftmax()
  {'input_in_fp16': False, 'input_in_bf16': False, 'input_in_float16': False, 'attn_mask_type': <AttnMaskType.padding: 1>, 'scaled_masked_softmax_fusion': False, 'mask_func': None, 'softmax_in_fp32': False, 'scale': None}
  {}
""",
    )


def test_absent_parameters():
    plain = FusedLayerNorm(4, elementwise_affine=False)
    assert plain.weight is plain.bias is FusedRMSNorm(4, elementwise_affine=False).weight is None
    assert FusedDense(4, 3, bias=False).bias is None
    assert not hasattr(FusedRMSNorm(4), "bias")


def test_class_hierarchy():
    """Trainers pick what to exempt from weight decay, and what to replace, with isinstance."""
    assert issubclass(MixedFusedLayerNorm, FusedLayerNorm) and issubclass(MixedFusedRMSNorm, FusedRMSNorm)
    assert not issubclass(FusedRMSNorm, FusedLayerNorm) and not issubclass(FusedLayerNorm, nn.LayerNorm)
    assert issubclass(layers.FusedLayerNorm, FusedLayerNorm) and issubclass(
        layers.FastLayerNorm, FastLayerNorm
    )
    assert issubclass(layers.MixedFusedLayerNorm, MixedFusedLayerNorm)
    assert all(issubclass(function, torch.autograd.Function) for function in APPLICATIONS)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda **o: FusedLayerNorm(4, **o), lambda **o: nn.LayerNorm(4, **o)),
        (lambda **o: MixedFusedLayerNorm(4, **o), lambda **o: nn.LayerNorm(4, **o)),
        (lambda **o: FastLayerNorm(4, **o), lambda **o: nn.LayerNorm(4, **o)),
        (lambda **o: layers.FusedLayerNorm(4, **o), lambda **o: nn.LayerNorm(4, **o)),
        (lambda **o: FusedRMSNorm(4, **o), lambda **o: nn.RMSNorm(4, **o)),
        (lambda **o: MixedFusedRMSNorm(4, **o), lambda **o: nn.RMSNorm(4, **o)),
        (lambda **o: FusedDense(4, 3, **o), lambda **o: nn.Linear(4, 3, **o)),
        (lambda **o: FusedDenseGeluDense(4, 5, 3, **o), lambda **o: nn.Sequential(nn.Linear(4, 5, **o), nn.Linear(5, 3, **o))),
    ],
)  # fmt: skip
def test_parameters_start_as_in_torch_also_from_the_meta_device(ours, theirs):
    def parameters(make):
        torch.manual_seed(0)
        return list(make(dtype=torch.bfloat16).parameters())

    def deferred(**options):
        module = ours(device="meta", **options).to_empty(device="cpu")
        module.reset_parameters()
        return module

    for make in (ours, deferred):
        torch.testing.assert_close(parameters(make), parameters(theirs), rtol=0, atol=0)


@pytest.mark.parametrize("layer", [MixedFusedLayerNorm, MixedFusedRMSNorm])
def test_a_mixed_norm_is_always_affine(layer):
    with pytest.warns(UserWarning, match="always affine"):
        assert layer(4, elementwise_affine=True).weight is not None
    with pytest.raises(RuntimeError, match="elementwise_affine cannot be False"):
        layer(4, elementwise_affine=False)


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("layer", [layers.FusedLayerNorm, layers.MixedFusedLayerNorm, layers.FastLayerNorm])
def test_transformer_layers_mark_their_parameters(layer, enabled):
    module, input = layer(4, 1e-2, sequence_parallel_enabled=enabled), torch.randn(3, 4)
    assert [x.sequence_parallel_enabled for x in (module, module.weight, module.bias)] == [enabled] * 3
    torch.testing.assert_close(module(input), nn.functional.layer_norm(input, (4,), eps=1e-2))


def test_manual_rms_norm():
    input, weight = torch.randn(3, 4), torch.randn(4)
    torch.testing.assert_close(
        manual_rms_norm(input, (4,), weight, 0.1), nn.functional.rms_norm(input, (4,), weight, 0.1)
    )


def test_the_norm_modules_survive_mindspeeds_patches(monkeypatch):
    for name in ("fused_layer_norm_affine", "FusedLayerNormAffineFunction"):
        monkeypatch.setattr(apex.normalization.fused_layer_norm, name, None)
    x = torch.randn(3, 4)
    for layer in (FusedLayerNorm, MixedFusedLayerNorm, FastLayerNorm):
        torch.testing.assert_close(layer(4)(x), nn.LayerNorm(4)(x))


def test_megatron_can_see_memory_efficient():
    for function in (FusedLayerNormAffineFunction, apex.contrib.layer_norm.layer_norm.FastLayerNormFN):
        assert "memory_efficient" in inspect.getfullargspec(function.forward).args


@pytest.mark.parametrize("name", [name for name in CASES if "Norm" in name or "norm" in name])
def test_a_norm_returns_no_view(name):
    """Megatron's pipeline schedule frees outputs, and refuses views."""
    assert CASES[name].module()(*CASES[name].inputs())._base is None


@pytest.mark.parametrize("name", [name for name in CASES if "softmax" not in name.lower()])
def test_an_output_can_be_changed_in_place(name):
    module, inputs = CASES[name].module(), CASES[name].inputs()
    module(*inputs).mul_(2)


def test_cached_rope_needs_both_tables():
    t, cos, _ = CASES["fused_apply_rotary_pos_emb_cached"].inputs()
    for name in ("fused_apply_rotary_pos_emb_cached", "FusedRoPECachedFunc"):
        with pytest.raises(RuntimeError, match="sin_ is None, but must be a tensor"):
            CASES[name].module()(t, cos, None)


def test_softmax_constructor_errors():
    def error(*args):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            FusedScaleMaskSoftmax(*args)
        return f"{caught.typename}: {caught.value}\n"

    causal = enums.AttnMaskType.causal
    errors = error(True, True, causal, True, mask_func, True, None)
    errors += error(True, False, causal, True, mask_func, False, 2.0)
    errors += error(True, False, 2, True, mask_func, True, None)
    assert_expected_inline(
        errors,
        """\
RuntimeError: input_in_fp16 and input_in_bf16 are both set, but at most one may be
RuntimeError: scale is 2.0, which needs softmax_in_fp32=True
ValueError: attn_mask_type is 2, but must be an apex.transformer.enums.AttnMaskType
""",
    )


PICKLABLE = [name for name in MODULES if not isinstance(CASES[name].module(), Call)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
@pytest.mark.parametrize("name", PICKLABLE)
def test_a_used_module_copies_and_pickles(name, duplicate):
    module, inputs = CASES[name].module(), CASES[name].inputs()
    output = module(*inputs)
    assert torch.equal(duplicate(module)(*inputs), output)


@pytest.mark.parametrize("function", APPLICATIONS, ids=lambda function: function.__name__)
def test_function_classes_pickle_by_name(function):
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("path", sorted(STORED.glob("layers-*.pt")), ids=lambda path: path.stem)
def test_what_each_release_stored_still_loads(path):
    """Never rewrite these files. A release that adds a layer or an attribute adds a file: see `store`."""
    for name, (module, state, inputs, output) in torch.load(path, weights_only=False).items():
        torch.testing.assert_close(module(*inputs), output)
        fresh = CASES[name].make_module()
        fresh.load_state_dict(state)
        torch.testing.assert_close(fresh(*inputs), output)


@torch.no_grad()
def store():
    """Write this release's file: `python tests/test_interface.py`."""
    entries = {}
    for name in PICKLABLE:
        module, inputs = CASES[name].module(), CASES[name].inputs(size=2)
        entries[name] = module, module.state_dict(), inputs, module(*inputs)
    with open(STORED / f"layers-{apex.__version__}.pt", "xb") as file:
        torch.save(entries, file)


if __name__ == "__main__":
    store()
