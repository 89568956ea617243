"""Under each of PyTorch's compilers, tracers and transforms, a layer gives what its eager call gives."""

import io

import pytest
import torch
from layer_cases import APPLICATIONS, CASES, FUNCTIONS, MODULES, WIDTH, application
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from apex.contrib.layer_norm import FastLayerNorm
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm
from apex.normalization.fused_layer_norm import FusedRMSNormAffineFunction
from apex.transformer.functional.fused_softmax import scaled_masked_softmax

pytestmark = pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "error:.*performance drop")


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def cotangent(output):
    return torch.arange(output.numel()).sin().view(output.shape).to(output)


def results(call, inputs, module):
    """The output, and the gradients of the floating inputs and of the module's parameters."""
    output = call(*inputs)
    leaves = [tensor for tensor in (*inputs, *module.parameters()) if tensor.requires_grad]
    return output, *torch.autograd.grad(output, leaves, cotangent(output))


def assert_same_as(module, transformed, inputs, owner=None):
    actual, expected = results(transformed, inputs, owner or module), results(module, inputs, module)
    assert_close(actual, expected)
    assert actual[0].stride() == expected[0].stride()


def as_pure_function(case, dtype=torch.float32, size=5):
    """The case as a function of its floating inputs and parameters, and those."""
    module, inputs = case.module(dtype), case.inputs(dtype, size=size)
    parameters = dict(module.named_parameters())

    def function(*leaves):
        leaves = iter(leaves)
        arguments = tuple(next(leaves) if tensor.requires_grad else tensor for tensor in inputs)
        return torch.func.functional_call(module, dict(zip(parameters, leaves, strict=True)), arguments)

    return function, tuple(tensor for tensor in (*inputs, *parameters.values()) if tensor.requires_grad)


def apex_ops(graph_module):
    graphs = (module.graph for module in graph_module.modules() if hasattr(module, "graph"))
    return [node for graph in graphs for node in graph.nodes if str(node.target).startswith("apex.")]


def is_fused(request):
    return "unfused" not in request.node.name


def test_compiles_to_one_graph_for_every_size(case, request):
    module, counter = case.module(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)
    assert_same_as(module, compiled, case.inputs(size=11))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_as(module, compiled, case.inputs(size=7))
    assert bool(apex_ops(counter.graphs[-1])) == is_fused(request)


@pytest.mark.parametrize("name", ["FusedLayerNormAffineFunction", "fused_apply_rotary_pos_emb", "FusedDense"])
def test_compiles_per_sample_gradients(name):
    module, (first, *rest) = CASES[name].module(), CASES[name].inputs()
    per_sample = torch.vmap(torch.func.grad(lambda sample: module(sample, *rest).sin().sum()))
    batch = torch.stack([first, first + 1]).detach()
    assert_close(torch.compile(per_sample, backend="aot_eager", fullgraph=True)(batch), per_sample(batch))


def test_compiles_an_alias_of_apply_without_gradients():
    apply, (x, weight) = FusedRMSNormAffineFunction.apply, CASES["fused_rms_norm_affine"].inputs()
    compiled = torch.compile(lambda x: apply(x, weight, (WIDTH,), 1e-5), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_close(compiled(x), apply(x, weight, (WIDTH,), 1e-5))


def test_compiles_a_scale_that_follows_the_size():
    def attend(scores):
        return scaled_masked_softmax(scores, None, scores.shape[-1] ** -0.5)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for keys in (5, 7):
        scores = torch.randn(2, 3, keys)
        assert_close(compiled(scores), attend(scores))


@pytest.mark.parametrize("name", [*MODULES, "fused_apply_rotary_pos_emb_thd"])
def test_compiled_autograd_after_an_eager_forward(name):
    function, leaves = as_pure_function(CASES[name])
    output = function(*leaves)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: output.backward(cotangent(output)), backend="eager")()
    assert_close((output, *(leaf.grad for leaf in leaves)), results(function, leaves, nn.Module()))


def test_inductor_compiles_every_op():
    names = "FusedLayerNorm", "FusedRMSNorm", "FusedDenseGeluDense", "FusedScaleMaskSoftmax"
    names += tuple(name for name in CASES if name.startswith("fused_apply"))
    modules = nn.ModuleList(CASES[name].module() for name in names)
    inputs = [CASES[name].inputs() for name in names]
    leaves = [tensor for tensor in (*sum(inputs, ()), *modules.parameters()) if tensor.requires_grad]

    def run_all(inputs):
        return [module(*arguments) for module, arguments in zip(modules, inputs, strict=True)]

    def train(call):
        outputs = call(inputs)
        return outputs, torch.autograd.grad(outputs, leaves, [cotangent(output) for output in outputs])

    assert_close(train(torch.compile(run_all, fullgraph=True)), train(run_all))


@pytest.mark.parametrize("name", MODULES)
def test_compiles_with_autocast_around_it(name):
    module, inputs = CASES[name].module(), CASES[name].inputs()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_as(module, torch.compile(module, backend="aot_eager", fullgraph=True), inputs)


@pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])
def test_export_keeps_the_ops_and_their_gradients(case, strict, request):
    module, inputs = case.module(), case.inputs()
    exported = torch.export.export(module, inputs, strict=strict).module()
    assert bool(apex_ops(exported)) == is_fused(request)
    assert_same_as(module, exported, case.inputs(seed=1), owner=exported)


def test_export_with_a_dynamic_batch_saves_and_loads():
    model = nn.Sequential(FusedLayerNorm(WIDTH), FusedDenseGeluDense(WIDTH, 6, WIDTH), FusedRMSNorm(WIDTH))
    program = torch.export.export(
        model, (torch.randn(5, WIDTH),), dynamic_shapes=[{0: torch.export.Dim("rows")}]
    )
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_same_as(model, loaded, (torch.randn(11, WIDTH, requires_grad=True),), owner=loaded)


def test_first_and_second_derivatives_match_finite_differences(case):
    function, leaves = as_pure_function(case, torch.float64, size=3)
    assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


def gradient_penalty(function, leaves):
    output = function(*leaves)
    gradients = torch.autograd.grad((output * cotangent(output)).square().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)


def test_second_derivative_of_the_kernels_matches_float64(case):
    actual, expected = (gradient_penalty(*as_pure_function(case, d)) for d in (torch.float32, torch.float64))
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=2e-5 * wanted.abs().max().item())


def test_func_grad(case):
    function, leaves = as_pure_function(case)

    def loss(*leaves):
        output = function(*leaves)
        return (output * cotangent(output)).sum()

    actual = torch.func.grad(loss, tuple(range(len(leaves))))(*(leaf.detach() for leaf in leaves))
    assert_close(actual, torch.autograd.grad(loss(*leaves), leaves))


def test_vmap_over_each_argument(case):
    function, leaves = as_pure_function(case)
    for index, leaf in enumerate(leaves):

        def of_one(value, index=index):
            return function(*leaves[:index], value, *leaves[index + 1 :])

        batch = torch.stack([leaf, leaf + 1, leaf * 2], -1)
        mapped, looped = torch.vmap(of_one, -1)(batch), torch.stack([of_one(v) for v in batch.unbind(-1)])
        assert_close(mapped, looped)
        assert_close(*(torch.autograd.grad(y, batch, cotangent(y)) for y in (mapped, looped)))


@pytest.mark.parametrize("name", ["scaled_masked_softmax", "fused_apply_rotary_pos_emb_thd"])
def test_vmap_over_a_mask_or_offsets(name):
    module, (first, integers, *rest) = CASES[name].module(), CASES[name].inputs()
    batch = torch.stack([integers, torch.zeros_like(integers)])
    mapped = torch.vmap(lambda one: module(first, one, *rest))(batch)
    assert_close(mapped, torch.stack([module(first, one, *rest) for one in batch]))


def test_forward_mode_when_nothing_requires_a_gradient(case):
    function, leaves = as_pure_function(case)
    primals, tangents = tuple(leaf.detach() for leaf in leaves), tuple(map(cotangent, leaves))
    expected = torch.autograd.functional.jvp(function, primals, tangents)
    assert_close(torch.func.jvp(function, primals, tangents), expected)
    with forward_ad.dual_level():
        output = function(*map(forward_ad.make_dual, primals, tangents))
        assert_close(tuple(forward_ad.unpack_dual(output)), expected)


def test_functionalize(case):
    function, leaves = as_pure_function(case)
    assert_close(torch.func.functionalize(function)(*(leaf.detach() for leaf in leaves)), function(*leaves))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, reentrant):
    function, leaves = as_pure_function(case)
    output = checkpoint(function, *leaves, use_reentrant=reentrant)
    output.backward(cotangent(output))
    assert_close((output, *(leaf.grad for leaf in leaves)), results(function, leaves, nn.Module()))


@pytest.mark.parametrize("policy", ["MUST_SAVE", "PREFER_RECOMPUTE"])
def test_selective_checkpointing(case, policy):
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy[policy])

    module = case.module()
    assert_same_as(
        module, lambda *a: checkpoint(module, *a, use_reentrant=False, context_fn=contexts), case.inputs()
    )


def test_inference_mode(case):
    expected = case.module()(*case.inputs())
    with torch.inference_mode():
        module, inputs = case.module(), case.inputs()
        output = module(*inputs)
    assert output.is_inference()
    assert torch.equal(output, expected)


def test_meta_device(case):
    def layouts(device):
        module = case.module(device=device)
        tensors = results(module, case.inputs(device=device), module)
        assert all(tensor.device.type == device for tensor in tensors)
        return [(tensor.shape, tensor.dtype) for tensor in tensors], tensors[0].stride()

    assert layouts("meta") == layouts("cpu")


def test_each_gradient_alone(case):
    function, leaves = as_pure_function(case)
    _, *expected = results(function, leaves, nn.Module())
    for wanted, gradient in zip(leaves, expected, strict=True):
        others_frozen = [leaf if leaf is wanted else leaf.detach() for leaf in leaves]
        assert_close(results(function, others_frozen, nn.Module())[1], gradient)


def test_trace_saves_and_runs_at_another_size(case):
    module = case.module()
    torch.jit.save(torch.jit.trace(module, case.inputs()), file := io.BytesIO())
    file.seek(0)
    loaded = torch.jit.load(file)
    assert "apex::" not in str(loaded.inlined_graph)
    assert_same_as(module, loaded, case.inputs(size=7), owner=loaded)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [FusedLayerNorm, MixedFusedLayerNorm])
def test_script(layer, input_dtype):
    module, input = layer(WIDTH), torch.randn(5, WIDTH, dtype=input_dtype, requires_grad=True)
    scripted = torch.jit.script(module)
    torch.testing.assert_close(results(scripted, (input,), scripted), results(module, (input,), module))


def test_script_without_parameters():
    case = CASES["FusedLayerNorm-2d-plain"]
    assert_same_as(case.module(), torch.jit.script(case.module()), case.inputs())


@pytest.mark.parametrize("base", APPLICATIONS, ids=lambda base: base.__name__)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_subclass_of_a_function_class_keeps_its_own_backward(base, compiled):
    class Doubling(base):
        @staticmethod
        def backward(ctx, grad):
            return base.backward(ctx, 2 * grad)

    doubling, plain = application(Doubling, like=base), application(base, like=base)
    function, leaves = as_pure_function(doubling)
    if compiled:
        function = torch.compile(doubling.module(), backend="eager", fullgraph=True)
    output, *gradients = results(function, doubling.inputs() if compiled else leaves, nn.Module())
    expected = results(*as_pure_function(plain), nn.Module())
    assert_close((output, *(gradient / 2 for gradient in gradients)), expected)


@pytest.mark.parametrize("base", APPLICATIONS, ids=lambda base: base.__name__)
def test_a_subclass_of_a_function_class_has_a_second_derivative(base):
    subclass = type("Subclass", (base,), {})
    function, leaves = as_pure_function(application(subclass, like=base), torch.float64, size=3)
    assert gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: FusedLayerNorm(WIDTH), lambda: nn.LayerNorm(WIDTH)),
        (lambda: MixedFusedLayerNorm(WIDTH), lambda: nn.LayerNorm(WIDTH)),
        (lambda: FastLayerNorm(WIDTH), lambda: nn.LayerNorm(WIDTH)),
        (lambda: FusedRMSNorm(WIDTH), lambda: nn.RMSNorm(WIDTH, 1e-5)),
        (lambda: FusedDense(WIDTH, 3), lambda: nn.Linear(WIDTH, 3)),
        (lambda: FusedDenseGeluDense(WIDTH, 6, 3), lambda: nn.Sequential(nn.Linear(WIDTH, 6), nn.GELU("tanh"), nn.Linear(6, 3))),
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_autocast_gives_what_torchs_own_layer_gives(ours, theirs, autocast_dtype, input_dtype):
    def run(make):
        torch.manual_seed(0)
        module, input = make(), torch.randn(5, WIDTH, dtype=input_dtype, requires_grad=True)
        return results(torch.autocast("cpu", autocast_dtype)(module), (input,), module)

    torch.testing.assert_close(run(ours), run(theirs), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("name", MODULES | FUNCTIONS)
def test_backward_inside_autocast_is_the_same_as_outside(name):
    function, leaves = as_pure_function(CASES[name])
    autocast = torch.autocast("cpu", torch.bfloat16)
    outside = results(autocast(function), leaves, nn.Module())
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(results(function, leaves, nn.Module()), outside)


@pytest.mark.parametrize("name", [name for name in MODULES | FUNCTIONS if "unfused" not in name])
def test_cuda_autocast_returns_its_dtype_as_in_apex(name):
    """On fake tensors, so that no GPU is needed. RoPE never casts."""
    module, inputs = CASES[name].module(), CASES[name].inputs()
    with FakeTensorMode(), torch.no_grad():
        fake = lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
        parameters, inputs = tree_map(fake, (dict(module.named_parameters()), inputs))
        torch.set_autocast_enabled("cuda", True)  # torch.autocast would turn itself off
        try:
            output = torch.func.functional_call(module, parameters, inputs)
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert output.dtype == (torch.float32 if "rotary" in name else torch.float16)
