"""What only the interpreter can show cheaply: offsets past 2^31, and that its own checks catch faults."""

import importlib

import oracle
import pytest
import torch
import triton
import triton.language as tl
from gpu import interpreter
from gpu.absent_gpu import forget_plans
from mla_reference import assert_tokens_close, problem

from apex._backends import mla, portable
from apex._backends import triton as backend
from apex._backends.triton import launch

pytestmark = pytest.mark.skipif(isinstance(tl.cdiv, triton.JITFunction), reason="needs --target triton")

WIDTH = 8192
ROWS = 2**18 + 2**14  # of WIDTH columns: the last rows lie past element 2^31


@pytest.fixture
def last_program(monkeypatch):
    """Runs the last program of each launch, on a GPU so large that it has little to do."""
    monkeypatch.setattr(interpreter, "most_programs", 1)
    monkeypatch.setattr(launch, "INTERPRETER", launch.INTERPRETER._replace(processors=2**19))
    forget_plans()
    yield
    forget_plans()


def huge(*shape):
    """Its last row is random. The rest is never touched, and so takes no memory."""
    tensor = torch.empty(shape, dtype=torch.bfloat16)
    tensor.view(-1, WIDTH)[-1].normal_()
    return tensor


def assert_last_rows_close(actual, expected):
    oracle.assert_close(actual.flatten()[-64:], expected.flatten()[-64:].double(), actual.dtype)


def test_norm_past_two_billion_elements(last_program):
    x, grad, options = huge(ROWS, WIDTH), huge(ROWS, WIDTH), ((WIDTH,), 1e-5, False, torch.bfloat16)
    output, stats = backend.norm(x, None, None, *options)
    assert_last_rows_close(output, portable.norm(x[-1:], None, None, *options)[0])
    options = None, None, (WIDTH,), False, False, torch.bfloat16, (False, False)
    expected = portable.norm_backward(grad[-1:], x[-1:], stats[:, -1:], *options)[0]
    assert_last_rows_close(backend.norm_backward(grad, x, stats, *options)[0], expected)


def test_softmax_past_two_billion_elements(last_program):
    x, grad = huge(ROWS // 4, 2, 2, WIDTH), huge(ROWS // 4, 2, 2, WIDTH)
    mask = torch.empty(x.shape, dtype=torch.bool)
    mask[-1].bernoulli_(0.3)
    output = backend.softmax(x, mask, 0.5, True)
    assert_last_rows_close(output, portable.softmax(x[-1:], mask[-1:], 0.5, True))
    expected = portable.softmax_backward(grad[-1, -1, -1:], output[-1, -1, -1:], 0.5, True)
    assert_last_rows_close(backend.softmax_backward(grad, output, 0.5, True), expected)


@pytest.mark.parametrize("batch_major", [False, True])
def test_rope_past_two_billion_elements(last_program, batch_major):
    t, freqs = huge(32, ROWS // 32, 64, 128), torch.randn(32, 1, 1, 128)
    output = backend.rope(t, freqs, None, None, batch_major, False)
    assert_last_rows_close(output[-1, -1], portable.rope(t[-1:, -1:], freqs[-1:], None, None, False, False))


def test_rope_2d_past_two_billion_elements(last_program):
    t, tables = huge(ROWS // 4, 4, 64, 128), torch.randn(4, 1, 2, 1, 64)
    assert_last_rows_close(
        backend.rope_2d(t, *tables, 2, 2, False), portable.rope_2d(t[-1:], *tables, 2, 2, False)
    )


def test_dense_epilogues_past_two_billion_elements(last_program):
    x, grad, output = huge(ROWS, WIDTH), huge(ROWS, WIDTH), huge(ROWS, WIDTH)
    plans = importlib.import_module("apex._backends.triton.dense")  # the products would touch every page
    plans._plan(x.device, 2, x.numel(), WIDTH)(x, output)
    assert_last_rows_close(output, torch.nn.functional.gelu(x[-1], approximate="tanh"))
    plans._plan_backward(x.device, 2, ROWS, WIDTH)[0](grad, x, output, None)
    assert_last_rows_close(output, torch.ops.aten.gelu_backward(grad[-1], x[-1], approximate="tanh"))


def test_mla_with_a_cache_of_two_billion_elements_and_slots_outside_it():
    case, cache = problem(0, 1), torch.empty(2**15, 128, 1, 576, dtype=torch.bfloat16)
    slots = torch.tensor([2**22, -2, 2**22 - 1, 2**31 - 1, -(2**31)], dtype=torch.int32)
    given = case.arguments | {"kv_cache": cache, "slotmapping": slots, "epsilon": 1e-6}
    backend.mla_preprocess(*(given[name] for name in mla.Arguments._fields))
    assert_tokens_close(cache[-1, -1], case.expected[1][2:3])


@launch.kernel
def _copy(source_ptr, target_ptr, source_step, target_step):
    at = tl.program_id(0)
    tl.store(target_ptr + at * target_step, tl.load(source_ptr + at * source_step))


@pytest.mark.parametrize(
    ("source_step", "target_step", "complaint"),
    [
        (4, 1, "outside every tensor"),
        (1, 0, "two programs write one address"),
        (0, 1, "a program reads what another writes"),
    ],
)
def test_the_interpreter_reports(source_step, target_step, complaint):
    x = torch.zeros(4)
    with pytest.raises(Exception, match=complaint):
        launch.Launch(_copy, x.device, 2, 32, source_step=source_step, target_step=target_step)(x, x)


def test_the_interpreter_reports_an_overflow(last_program):
    x = torch.zeros(4)
    with pytest.raises(Exception, match="a 32-bit integer overflows"):
        launch.Launch(_copy, x.device, 5, 32, source_step=2**30, target_step=0)(x, x)
