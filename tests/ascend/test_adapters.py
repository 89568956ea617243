"""What is particular to aclnn: its operators' limits and quirks, private formats, constants and syncs."""

import gc
import re
import weakref

import cann
import oracle
import pytest
import torch
import torch_npu
from layer_cases import CASES, FUNCTIONS, MODULES

import apex.npu
from apex.npu._signature import parse
from ascend.support import ROOT, assert_matches_cpu, prepare, randn

ops = torch.ops.apex
LAYERS = [*MODULES, *FUNCTIONS]


def launches_matching_cpu(op, *args, **tolerance):
    """Runs an op on the NPU, compares it with float64 on the CPU, and returns what it launched."""

    def each(convert):
        return [convert(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]

    on_device = each(lambda tensor: tensor.npu())
    with cann.trace() as trace:
        result = op(*on_device)
    expected = op(*each(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor))
    torch.testing.assert_close(result.cpu(), expected.to(result.dtype), equal_nan=True, **tolerance)
    return trace.launches


def test_declarations_agree_with_the_headers():
    """Symbols come from dlsym, so no compiler compares the two."""
    sources = "".join(path.read_text() for path in (ROOT / "csrc/ascend").glob("*.cpp"))
    declared = re.findall(r"^ACLNN\((\w+),([^;]*)\);", sources, re.MULTILINE)
    assert len(declared) >= 15
    for name, parameters in declared:
        ours, theirs = parse(name, parameters, from_header=False), apex.npu.signature(name)
        assert [p.type for p in ours.parameters] == [p.type for p in theirs.parameters], name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", [name for name in LAYERS if "unfused" not in name])
def test_no_sync_no_upload_and_no_constant_rebuilt(name, dtype):
    case = CASES[name]
    module, inputs = case.module(dtype, "npu"), case.inputs(dtype, "npu")
    for table in inputs[1:] if "rotary" in name else ():
        table.requires_grad_(False)  # the gradient of a table is plain PyTorch
    grad, traces = torch.ones_like(module(*inputs)), []
    with torch.npu.stream(torch.npu.Stream()):
        for _ in range(2):
            with cann.trace() as trace:
                torch.autograd.grad(module(*inputs), inputs[0], grad)
            assert not trace.syncs and not trace.uploads
            traces.append(trace.launches)
    assert all(launch.startswith("aclnn") for launch in traces[1])
    assert not {"aclnnInplaceFillScalar", "aclnnInplaceZero", "aclnnTriu", "aclnnArange"} & set(traces[1])


@pytest.fixture
def to_private_format():
    def convert(tensor):
        if tensor.dim() < 2 or not tensor.is_floating_point():
            return tensor
        tensor = torch_npu.npu_format_cast(tensor, cann.FRACTAL_NZ)
        assert torch_npu.get_npu_format(tensor) == cann.FRACTAL_NZ
        return tensor

    torch.npu.config.allow_internal_format = True
    yield convert
    torch.npu.config.allow_internal_format = False


PRIVATE_FORMAT_CALLS = {
    "norm": lambda t: ops.norm(t(3, 4, 20), t(4, 20), t(4, 20), [4, 20], 1e-5, False, torch.float32),
    "rms_norm": lambda t: ops.norm(t(3, 4, 20), t(4, 20), None, [4, 20], 1e-5, True, torch.float32),
    "norm_backward": lambda t: ops.norm_backward(t(3, 4, 20), t(3, 4, 20), t(2, 3), t(4, 20), t(4, 20), [4, 20], False, False, torch.float32, [True, True]),
    "norm_backward_from_output": lambda t: ops.norm_backward(t(3, 4, 20), t(3, 4, 20), t(2, 3), t(4, 20), t(4, 20), [4, 20], False, True, torch.float32, [True, True]),
    "softmax": lambda t: [ops.softmax(t(2, 3, 20), None, 0.5, False)],
    "softmax_backward": lambda t: [ops.softmax_backward(t(2, 3, 20), t(2, 3, 20), 0.5, False)],
    "rope": lambda t: [ops.rope(t(3, 2, 2, 20), t(5, 1, 1, 8), t(5, 1, 1, 8), None, True, False)],
    "rope_thd": lambda t: [ops.rope(t(3, 2, 20), t(5, 1, 1, 20), None, torch.tensor([0, 2, 3]).npu(), False, False)],
    "rope_2d": lambda t: [ops.rope_2d(t(2, 6, 2, 8), *(t(1, 3, 1, 4) for _ in range(4)), 2, 3, False)],
    "dense": lambda t: ops.dense(t(2, 3, 20), t(5, 20), t(5), True),
    "dense_backward": lambda t: ops.dense_backward(t(3, 5), t(3, 20), t(5, 20), t(3, 5), [True] * 3),
    "accumulate_weight_grad": lambda t: [total := t(5, 20), ops.accumulate_weight_grad(total, t(3, 5), t(3, 20))][:1],
}  # fmt: skip


@pytest.mark.parametrize("name", PRIVATE_FORMAT_CALLS)
def test_private_formats(name, to_private_format):
    def run(convert):
        torch.manual_seed(0)
        return [result.cpu() for result in PRIVATE_FORMAT_CALLS[name](lambda *shape: convert(randn(*shape)))]

    torch.testing.assert_close(run(to_private_format), run(lambda tensor: tensor), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_layer_norm_statistics_are_float32(dtype):
    x = randn(3, 256, dtype=dtype) + 30
    stats = ops.norm(x, x[0], x[1], [256], 0.0, False, dtype)[1].cpu()
    variance, mean = torch.var_mean(x.cpu().float(), 1, correction=0)
    torch.testing.assert_close(stats, torch.stack([variance.rsqrt(), mean]))


def test_rms_norm_with_a_negative_eps():
    launches_matching_cpu(
        lambda x: ops.norm(x, None, None, [8], -0.01, True, x.dtype)[0], torch.randn(3, 8) + 3
    )


def test_more_dimensions_than_aclnn_takes():
    x = torch.randn([2] * 9 + [4]).bfloat16()
    launches_matching_cpu(lambda x: ops.norm(x, None, None, [4], 1e-5, False, torch.float32)[0], x)
    launches_matching_cpu(ops.softmax, x, None, 0.5, True)
    launches_matching_cpu(ops.softmax_backward, x, x.abs(), 0.5, False)


@pytest.mark.parametrize(("keys", "fused"), [(4096, True), (4097, False)])
def test_softmax_key_limit(keys, fused):
    x, mask = torch.randn(2, keys).bfloat16(), torch.rand(2, keys) < 0.5
    launches = launches_matching_cpu(ops.softmax, x, mask, 0.7, False)
    assert ("aclnnScaledMaskedSoftmax" in launches) == fused
    launches = launches_matching_cpu(ops.softmax_backward, x, ops.softmax(x, mask, 0.7, False), 0.7, False)
    assert ("aclnnScaledMaskedSoftmaxBackward" in launches) == fused


@pytest.mark.parametrize("scale", [1.0, 0.5, 0.0, -2.0, 1e-60])
def test_softmax_hidden_keys_lose_to_any_score(scale):
    x = torch.tensor([[-60000.0, -60002.0, 5.0], [1.0, 2.0, 3.0]])
    mask = torch.tensor([[False, False, True], [True, True, True]])
    launches_matching_cpu(ops.softmax, x, mask, scale, False)


@pytest.mark.parametrize(
    ("scale", "widened"), [(0.125, False), (2.0**-14, False), (2.0**-26, True), (0.3, True), (4.0, True)]
)
def test_softmax_scales_float16_exactly(scale, widened):
    x = torch.tensor([[60000.0, 59968.0, 0.0], [101.0, 100.0, 99.0]]).half()
    assert ("aclnnCast" in launches_matching_cpu(ops.softmax, x, None, scale, False)) == widened


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize(
    ("shape", "fused"),
    [((2, 1, 2, 894), True), ((2, 1, 2, 896), False), ((2, 999, 1, 2), True), ((2, 1000, 1, 2), False), ((2, 1, 1000, 2), False), ((1000, 2, 1, 2), True)],
)  # fmt: skip
def test_rope_limits(shape, fused, adjoint):
    cos, sin = torch.randn(2, shape[0], 1, 1, shape[3])
    launches = launches_matching_cpu(ops.rope, torch.randn(shape), cos, sin, None, False, adjoint)
    assert launches[-1].startswith("aclnnRotaryPositionEmbedding") == fused


@pytest.mark.parametrize(
    ("batch", "operator"), [(127, "aclnnRotaryPositionEmbeddingGrad"), (129, "aclnnRotaryPositionEmbedding")]
)
def test_rope_backward_of_positions_beyond_2_mib(batch, operator):
    t, (cos, sin) = torch.randn(2, batch, 32, 128), torch.randn(2, 2, 1, 1, 128)
    assert launches_matching_cpu(ops.rope, t, cos, sin, None, False, True)[-1] == operator


@pytest.mark.slow
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize(("rows", "parts"), [(4095, [4095]), (4097, [4095, 2])])
def test_norms_split_2_to_the_32_elements(rows, parts, rms):
    x = randn(2**20 + rows, dtype=torch.half).as_strided((rows, 2**20), (1, 1))
    with cann.no_kernels(), cann.trace() as trace:
        ops.norm(x, None, None, [2**20], 1e-5, rms, x.dtype)
    seen = [
        [(arg.shape[0], arg.offset) for arg in call.args.values() if len(getattr(arg, "shape", ())) == 2]
        for call in trace.calls
        if "Norm" in call.name
    ]
    assert seen == [  # input, output, mean, rstd
        [(count, at) for at in (first, first * 2**20, *([] if rms else [rows + first]), first)]
        for first, count in zip((0, 4095), parts, strict=False)
    ]


@pytest.mark.parametrize("width", [50, 5000])
def test_layer_norm_of_a_huge_mean_errs_by_the_rounding_of_that_mean_alone(width):
    x, half_a_last_place = torch.randn(64, width) - 1e6, 2.0**-5
    rstd = ops.norm(x.npu(), None, None, [width], 0.0, False, x.dtype)[1][0].cpu()
    excess = rstd.double() ** -2 - x.double().var(1, correction=0)
    assert excess.min() > -1e-6 and excess.max() < half_a_last_place**2 + 1e-6


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rope_rounds_its_tables_and_nothing_else(dtype, adjoint):
    t, angles = torch.randn(9, 2, 3, 16).to(dtype), torch.randn(9, 1, 1, 16) * 1000
    cos, sin = angles.cos(), angles.sin()
    expected = ops.rope(t.double(), cos.to(dtype), sin.to(dtype), None, False, adjoint).to(dtype)
    for tables in ((angles.npu(), None), (cos.npu(), sin.npu())):
        assert torch.equal(ops.rope(t.npu(), *tables, None, False, adjoint).cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rope_is_nearer_float64_than_apex_on_cuda(dtype):
    t, angles = torch.randn(64, 2, 4, 128).to(dtype), torch.randn(64, 1, 1, 128) * 1000
    exact = oracle.rope(t.double(), angles.double())
    ours = ops.rope(t.npu(), angles.npu(), None, None, False, False).cpu()
    as_apex = oracle.rope_cached(t, angles.cos().to(dtype), angles.sin().to(dtype))  # each product is rounded
    assert (ours - exact).norm() < (as_apex - exact).norm()
    assert (ours - exact).norm() < 1.5 * (exact.to(dtype) - exact).norm()


@pytest.mark.parametrize("batch_major", [False, True])
def test_rope_layout_is_never_mistaken(batch_major):
    """The operator infers it from which sizes are equal, so try every coincidence, with tables that are too long."""
    table = torch.randn(3, 1, 1, 4)
    for sizes in torch.cartesian_prod(*[torch.tensor([1, 2, 3])] * 3).tolist():
        for adjoint in (False, True):
            launches_matching_cpu(ops.rope, torch.randn(*sizes, 4), table, None, None, batch_major, adjoint)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("bounds", [[0], [2, 4], [0, 99], [-2, 3], [5, 1, 3], [0, 2**31 - 1, -(2**31)]])
def test_bad_cu_seqlens_reach_no_other_memory(bounds, dtype):
    """The emulator fails a launch whose index is out of range."""
    t, angles = torch.randn(6, 1, 2), torch.arange(1.0, 4.0).view(3, 1, 1, 1).expand(3, 1, 1, 2)
    result = ops.rope(
        t.npu(), angles.npu(), None, torch.tensor(bounds, dtype=dtype).npu(), False, False
    ).cpu()
    torch.testing.assert_close(result.norm(dim=-1), t.norm(dim=-1))


def test_a_token_outside_every_sequence_keeps_its_bits():
    t = torch.tensor([[[1.0, 2.0]], [[torch.inf, 3.0]]])
    launches_matching_cpu(ops.rope, t, torch.ones(1, 1, 1, 2), None, torch.tensor([0, 1]), False, False)


@pytest.mark.parametrize(("rows", "operands"), [(1, torch.float32), (2, torch.bfloat16)])
def test_a_weight_gradient_of_one_row_is_widened(rows, operands):
    total, ones = torch.zeros(rows, 2).npu(), torch.ones(257, 2).bfloat16().npu()
    with cann.trace() as trace:
        ops.accumulate_weight_grad(total, ones[:, :rows], ones)
    assert trace.call("aclnnInplaceAddmm").args["mat1"].dtype == operands
    assert (total.cpu() == 257).all()  # which bfloat16 cannot hold


def builds_mask(keys):
    x = torch.empty(2, keys, device="npu")
    with cann.trace() as trace:
        ops.softmax(x, None, 1.0, True)
    return "aclnnTriu" in trace.launches


def test_constants_belong_to_a_stream():
    assert builds_mask(1001) and not builds_mask(1001)
    with torch.npu.stream(torch.npu.Stream()):
        assert builds_mask(1001) and not builds_mask(1001)


def test_constants_are_dropped_when_unused():
    assert builds_mask(1002) and builds_mask(1003)
    for keys in range(2000, 2130):
        assert builds_mask(keys) and not builds_mask(1003)
    assert builds_mask(1002)


def test_a_graph_builds_its_own_constants():
    assert builds_mask(1004)
    with cann.capturing():
        assert builds_mask(1004) and builds_mask(1005)
    assert builds_mask(1005) and not builds_mask(1004)


def test_constants_made_in_inference_mode_serve_training():
    with torch.npu.stream(torch.npu.Stream()):
        case = CASES["FusedLayerNorm-2d-plain"]
        with torch.inference_mode():
            case.module(device="npu")(*case.inputs(device="npu"))
        assert_matches_cpu("FusedLayerNorm-2d-plain", prepare(case, "npu")())


def test_a_queued_launch_keeps_no_tensor_alive():
    ops.norm(randn(4, 64), None, None, [64], 1e-5, True, torch.float32)
    gc.collect()
    before, x = torch.npu.memory_allocated(), randn(4, 64)
    with cann.slow_launches():
        ops.norm(x, None, None, [64], 1e-5, True, torch.float32)
        reference = weakref.ref(x)
        del x
        assert reference() is None and torch.npu.memory_allocated() == before
