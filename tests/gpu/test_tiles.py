"""The shapes at which the Triton launchers change their plan. Run with `--target triton` or `cuda`."""

import math

import oracle
import pytest
import torch
from gpu.absent_gpu import forget_plans
from mla_reference import problem
from oracle import compare, randn
from torch import bfloat16, float16, float32

from apex._backends.triton import launch
from apex._ops.dense import dense
from apex._ops.norm import apply_norm
from apex._ops.rope import rope
from apex._ops.softmax import softmax
from apex.mla import mla_preprocess


@pytest.fixture
def h100(monkeypatch):
    """Makes the interpreter plan for an H100's many processors."""
    monkeypatch.setattr(launch, "INTERPRETER", launch.INTERPRETER._replace(processors=132))
    forget_plans()
    yield
    forget_plans()


def check_norm(target, x, rms, keep_output=False):
    width, dtype = x.shape[-1], x.dtype
    weight = (torch.rand(width) + 0.5).to(dtype).requires_grad_()
    bias = None if rms else randn(width, dtype=dtype, grad=True)
    compare(
        target,
        lambda x, weight, bias: apply_norm(None, x, weight, bias, width, 1e-5, rms, dtype, keep_output),
        lambda x, weight, bias: (
            oracle.rms_norm(x, weight, (width,), 1e-5)
            if rms
            else oracle.layer_norm(x, weight, bias, (width,), 1e-5)
        ),
        *(x.requires_grad_(), weight, bias),
        through=(float32, dtype if keep_output else float32),
    )


@pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "keep_output"),
    [
        pytest.param(500, 100, float32, False, id="rows-share-a-program"),
        pytest.param(4, 4096, bfloat16, False, id="one-program-writes-the-weight-gradient"),
        pytest.param(7, 8192, bfloat16, True, id="widest-block"),
        pytest.param(5, 8200, bfloat16, False, id="paired"),
        pytest.param(5, 8193, float32, False, id="split-as-unaligned"),
        pytest.param(3, 12288, float32, True, id="split-as-output-saved"),
        pytest.param(2, 32768, bfloat16, False, id="widest-on-chip"),
        pytest.param(2, 32772, float32, False, id="streamed"),
    ],
)
def test_norm(target, rms, rows, width, dtype, keep_output):
    check_norm(target, randn(rows, width, dtype=dtype), rms, keep_output)


@pytest.mark.parametrize(("rows", "width"), [(260, 2048), (9, 16384), (5, 16400)])
def test_norm_gradients_from_many_programs(target, h100, rows, width):
    check_norm(target, randn(rows, width), rms=False)


@pytest.mark.parametrize("width", [1000, 8191, 8200])
@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)
def test_a_constant_16_bit_row_normalizes_to_zero(target, width, dtype):
    x = torch.tensor([0.1, -7.3, 2047.0, 60000.0], dtype=dtype, device=target.device)[:, None].repeat(
        1, width
    )
    output = apply_norm(None, x, None, None, width, 1e-5, False, float32, False)
    oracle.assert_close(output, torch.zeros(4, width, dtype=torch.float64), scale=1.0)


def test_norm_of_heads_inside_a_fused_projection(target):
    check_norm(target, randn(37, 12, 64, dtype=bfloat16)[:, 4:9], rms=True)


def test_a_streamed_norm_whose_first_block_is_far_from_its_mean(target):
    check_norm(target, randn(2, 40000) + torch.linspace(-100, 100, 40000), rms=False)


def check_softmax(target, x, mask, causal):
    compare(
        target, softmax, oracle.softmax, x.requires_grad_(), mask, 0.7, causal, through=(float32, x.dtype)
    )


@pytest.mark.parametrize("keys", [24, 16384, 16392, 32768, 32773])
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_softmax(target, keys, dtype):
    mask = torch.rand(3, keys) < 0.3
    mask[0], mask[1, : keys * 3 // 4] = (
        True,
        True,
    )  # one row sees nothing, and one nothing in its first blocks
    check_softmax(target, randn(1, 3, keys, dtype=dtype), mask, causal=True)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("keys", "key"), [(500, 1), (40000, 0), (40000, 39999)])
def test_softmax_spreads_a_nan_over_the_visible_keys_of_its_row(target, poison, keys, key):
    x = randn(2, keys)
    x[0, key] = poison
    compare(target, softmax, oracle.softmax, x, torch.arange(keys) % 7 == 3, 1.0, False)


@pytest.mark.parametrize(
    "mask_shape",
    [(), (8,), (5, 1), (2, 1, 1, 1, 8), (2, 3, 1, 5, 8), (2, 1, 4, 5, 8), (1, 3, 1, 1, 1)],
    ids=str,
)
def test_softmax_with_masks_that_broadcast_in_any_pattern(target, mask_shape):
    check_softmax(target, randn(2, 3, 4, 5, 8), torch.rand(mask_shape) < 0.3, causal=False)


@pytest.mark.parametrize(
    ("heads", "channels", "width"), [(40, 128, 128), (17, 80, 80), (1, 64, 64), (3, 600, 4), (2, 1200, 600)]
)
def test_rope(target, heads, channels, width):
    t, freqs = randn(5, 2, heads, channels, dtype=bfloat16, grad=True), randn(5, 1, 1, width) * 1e4
    compare(target, lambda t, freqs: rope(t, freqs, None, None, True, False), oracle.rope, t, freqs)


@pytest.mark.parametrize("sequences", [0, 1, 2, 3, 100])
def test_rope_finds_each_tokens_sequence(target, sequences):
    bounds = torch.randint(0, 60, (sequences + 1,)).sort().values
    compare(
        target,
        lambda t, bounds, freqs: rope(t, freqs, None, bounds, False, False),
        oracle.rope_thd,
        *(randn(60, 2, 16), bounds, randn(60, 1, 1, 16)),
    )


@pytest.mark.parametrize("bounds", [[0, 50], [-9, 4], [7, 2, 90, 1], [-(2**31), 2**31 - 1]], ids=str)
def test_rope_stays_inside_its_tensors_whatever_the_bounds(target, bounds):
    """On a device nobody checks them. A rotation keeps the length of each pair, whichever angle it took."""
    t, freqs = randn(20, 2, 2).to(target.device), randn(6, 1, 1, 1).repeat(1, 1, 1, 2).to(target.device)
    bounds = torch.tensor(bounds, dtype=torch.int32, device=target.device)
    output = rope.select_backend((t,)).rope(t, freqs, None, bounds, False, False)
    torch.testing.assert_close(output.norm(dim=-1), t.norm(dim=-1))


@pytest.mark.parametrize(("rows", "width"), [(3, 7), (100, 300)])
@pytest.mark.parametrize("gelu", [False, True])
def test_dense(target, h100, rows, width, gelu):
    def exact(x, weight, bias, gelu):
        y = x @ weight.T + bias
        return torch.nn.functional.gelu(y, approximate="tanh") if gelu else y

    compare(target, dense, exact, *(randn(*s, grad=True) for s in ((rows, 4), (width, 4), (width,))), gelu)


@pytest.mark.parametrize("quant_mode", [0, 2, 3])
def test_mla_splits_the_depth_among_programs(target, h100, quant_mode):
    case = problem(1, quant_mode, tokens=3, heads=1, hidden=1301)
    case.check(mla_preprocess(**case.on(target.device)))


def test_mla_with_rows_of_several_blocks(target):
    case = problem(1, 2, tokens=2, heads=1, hidden=8200)
    case.check(mla_preprocess(**case.on(target.device)))
