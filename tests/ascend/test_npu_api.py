"""apex.npu: any operator by name."""

import copy
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cann
import pytest
import torch
from expecttest import assert_expected_inline

from apex import _backends, npu
from apex.npu._signature import declarations, parse
from ascend.support import assert_nothing_leaked, in_new_process, randn

VENDOR = Path(os.environ["ASCEND_OPP_PATH"], "vendors/emulated")


def test_by_position_or_name():
    x, out = randn(3, 4), randn(4, 3).t()
    for call in (lambda: npu.operator("Abs")(x, out), lambda: npu.operator("aclnnAbs")(out=out, self=x)):
        out.zero_()
        call()
        assert torch.equal(out.cpu(), x.cpu().abs())


def test_custom_operator():
    x, out = randn(3, 2), randn(3, 2)
    npu.operator("AffineCustom")(x, factors=[2, 0.5], shift=1, activation="relu", out=out)
    torch.testing.assert_close(out.cpu(), (x.cpu() * torch.tensor([2, 0.5]) + 1).relu())


def test_strided_output_of_an_operator_that_ignores_strides():
    x, out = randn(3, 2), randn(2, 3).t()
    npu.operator("AffineCustom")(x, None, [1, 1], 0, "none", out)
    assert torch.equal(out.cpu(), x.cpu())


def test_every_kind_of_argument_arrives():
    x, row, stats = randn(3, 4), randn(4), randn(3, 1)
    calls = {
        "ReduceSum": ((x, [0], False, torch.float32, row), {"dims": (0,), "keepDims": 0, "dtype": 0}),
        "Addmm": ((row, x, randn(4, 4), 2, 0.5, randn(3, 4), 1), {"beta": 2, "alpha": 0.5, "cubeMathType": 1}),
        "Muls": ((x, torch.tensor(0.1).half(), x), {"other": torch.tensor(0.1).half().item()}),
        "LayerNormBackward": ((x, x, (4,), stats, stats, None, None, [False, True, False], None, row, None), {"outputMask": (False, True, False), "biasOptional": None}),
        "ApplyAdamWV2": ((randn(4), randn(4), randn(4).abs(), None, row, torch.ones(1).npu(), 0.5, 0.25, 0.125, 2, 4, False, True), {"lr": 0.5, "beta1": 0.25, "beta2": 0.125, "weightDecay": 2, "eps": 4, "amsgrad": 0, "maximize": 1}),
    }  # fmt: skip
    for name, (arguments, expected) in calls.items():
        with cann.trace() as trace:
            npu.operator(name)(*arguments)
        assert {key: trace.call(f"aclnn{name}").args[key] for key in expected} == expected
    assert_nothing_leaked()


def test_tensor_list():
    parts, out = [randn(2), randn(3)], randn(5)
    npu.operator("Cat")(parts, 0, out)
    assert torch.equal(out.cpu(), torch.cat([part.cpu() for part in parts]))


def test_in_order_on_the_current_stream_of_the_tensors_device():
    x, stream = randn(3, device="npu:1"), torch.npu.Stream("npu:1")
    with torch.npu.stream(stream), cann.trace() as trace, cann.slow_launches():
        y = x - 5
        npu.operator("Abs")(y, y)
        y = y * 2
    assert (trace.call("aclnnAbs").device, trace.call("aclnnAbs").stream) == (1, stream.npu_stream)
    assert not trace.syncs
    torch.testing.assert_close(y.cpu(), (x.cpu() - 5).abs() * 2)


def test_first_call_of_a_thread():
    x, out = randn(3), randn(3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(npu.operator("Abs"), x, out).result()
    assert torch.equal(out.cpu(), x.cpu().abs())


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        npu.operator("Sin")(x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, grad):
        npu.operator("Cos")(*ctx.saved_tensors, out := torch.empty_like(grad))
        return out * grad


def test_in_a_training_step():
    x = randn(5).requires_grad_()
    Sine.apply(x).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), x.detach().cpu().cos())


def test_in_a_compiled_function():
    absolute = npu.operator("Abs")

    @torch.compile(backend="eager")
    def function(x):
        absolute(x + 1, out := torch.empty_like(x))
        return out * 2

    x = randn(5)
    torch.testing.assert_close(function(x).cpu(), (x.cpu() + 1).abs() * 2)


def test_autograd_notices_a_saved_tensor_that_was_written():
    x, saved = randn(3).requires_grad_(), randn(3)
    y = (x * saved).sum()
    npu.operator("Abs")(saved, randn(3))
    y.backward(retain_graph=True)
    npu.operator("Abs")(randn(3), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_copies_and_pickles():
    x = randn(3)
    pickle.loads(pickle.dumps(copy.deepcopy(npu.operator("Abs"))))(x, x)
    assert x.cpu().min() >= 0


def test_listing_and_signatures():
    assert {"Abs", "FastLayerNorm", "AffineCustom"} <= set(npu.operators())
    assert_expected_inline(str(npu.signature("Abs")), """aclnnAbs(const aclTensor* self, aclTensor* out)""")
    assert all(npu.operator(name).signature == npu.signature(name) for name in npu.operators())


@pytest.mark.parametrize("tail", ["", ", uint64_t *workspaceSize, aclOpExecutor **executor"])
def test_signature_from_the_caller(tail):
    x, out = randn(3), randn(3)
    npu.operator("Abs", f"aclTensor const *x, aclTensor * const y{tail}")(x=x, y=out)
    assert torch.equal(out.cpu(), x.cpu().abs())


def test_header_syntax():
    header = """
        // aclnnStatus aclnnOldGetWorkspaceSize(int a, uint64_t* size, aclOpExecutor** executor);
        /* aclnnStatus aclnnOlderGetWorkspaceSize(int a, uint64_t* size, aclOpExecutor** executor); */
        __attribute__((visibility("default"))) aclnnStatus
        aclnnNewGetWorkspaceSize (const aclTensor *x /* in, (or out) */, const bool flag, // why, not
            const aclTensor*yOut, uint64_t *size, aclOpExecutor * * executor) ;
        aclnnStatus aclnnNew(void* workspace, uint64_t size, aclOpExecutor* executor, aclrtStream stream);
    """
    (signature,) = (parse(*found, from_header=True) for found in declarations(header))
    assert str(signature) == "aclnnNew(const aclTensor* x, const bool flag, const aclTensor* yOut)"
    assert signature.outputs == ["yOut"]


def test_outputs():
    expected = {
        "LayerNormBackward": ["gradInputOut", "gradWeightOut", "gradBiasOut"],
        "InplaceAddmm": ["selfRef"],
        "GeluBackward": ["gradInput"],
        "ForeachNonFiniteCheckAndUnscale": ["scaledGrads", "foundInf"],
    }
    assert {name: npu.signature(name).outputs for name in expected} == expected
    assert parse(
        "InplacePow", "const aclTensor* self, const aclTensor* exponent", from_header=False
    ).outputs == ["self"]


MISTAKES = {
    "no header declares aclnnAbss. Did you mean Abs": lambda x: npu.operator("Abss"),
    "aclnnNope is not in this CANN installation": lambda x: npu.operator("Nope", "aclTensor* x"),
    "name is '../x'": lambda x: npu.operator("../x"),
    "takes `long n`, a type that apex.npu cannot pass": lambda x: npu.operator("Abs", "long n"),
    r"takes `int64_t\* n`": lambda x: npu.operator("Abs", "int64_t* n"),
    r"parameter 'aclTensor\*', but each must be a type and a name": lambda x: npu.operator("Abs", "aclTensor*"),
    "parameter 'unsigned int'": lambda x: npu.operator("Abs", "unsigned int"),
    "two parameters of one name": lambda x: npu.operator("Abs", "int a, int a"),
    "takes 2 arguments, but got 3": lambda x: npu.operator("Abs")(x, x, x),
    "no argument for out": lambda x: npu.operator("Abs")(x),
    "unknown or repeated argument: self": lambda x: npu.operator("Abs")(x, self=x),
    "self is of type list, but must be a tensor": lambda x: npu.operator("Abs")([1.0], x),
    "out is on cpu, but must be on an NPU": lambda x: npu.operator("Abs")(x, torch.empty(2)),
    "out is on npu:1, but must be on npu:0": lambda x: npu.operator("Abs")(x, torch.empty(2, device="npu:1")),
    "self has 9 dimensions": lambda x: npu.operator("Abs")(x.view(2, *[1] * 8), x),
    "self requires a gradient": lambda x: npu.operator("Abs")(x.detach().requires_grad_(), x),
    "self is a lazily negated": lambda x: npu.operator("Abs")(x._neg_view(), x),
    "must not be expanded": lambda x: npu.operator("Abs")(x, x[:1].expand(2)),
    r"out has shape \[2, 2\] and strides \[1, 1\]": lambda x: npu.operator("Abs")(x.expand(2, 2), x.new_empty(3).unfold(0, 2, 1)),
    "was given no tensor": lambda x: npu.operator("Abs")(None, None),
    r"tensors\[1\] is of type NoneType": lambda x: npu.operator("Cat")([x, None], 0, x),
    "dim is of type float, but must be an int": lambda x: npu.operator("Softmax")(x, 0.0, x),
    "dim is of type bool": lambda x: npu.operator("Softmax")(x, True, x),
    "cubeMathType is 256, but must be from -128 to 127": lambda x: npu.operator("Mm")(x, x, x, 256),
    "dtype is of type int, but must be a torch.dtype": lambda x: npu.operator("Cast")(x, 0, x),
    "CANN has no dtype for QInt8": lambda x: npu.operator("Cast")(x, torch.qint8, x),
    "other is a tensor, so it must be on the CPU": lambda x: npu.operator("Muls")(x, x[0], x),
    r"factors\[0\] is 1e\+39, but must fit a C float": lambda x: npu.operator("AffineCustom")(x, None, [1e39], 0, "", x),
    "activation holds a null character": lambda x: npu.operator("AffineCustom")(x, None, [], 0, "relu\0x", x),
}  # fmt: skip


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_before_the_call(message):
    x = randn(2)
    with (
        cann.trace() as trace,
        pytest.raises((TypeError, ValueError, LookupError, RuntimeError), match=message),
    ):
        MISTAKES[message](x)
    assert not trace.calls
    assert_nothing_leaked()


def test_vendors_come_before_cann():
    x = randn(2)
    npu.operator("Tanh")(x, x)
    npu.operator("Abs")(x, x)
    assert cann.library_of("aclnnTanh").name == "libcust_opapi.so"
    assert cann.library_of("aclnnAbs").name == "libopapi_math.so"


def test_custom_path_comes_before_vendors(tmp_path):
    package = shutil.copytree(VENDOR, tmp_path / "mine")
    header = "aclnnStatus aclnn{}GetWorkspaceSize({}, uint64_t* size, aclOpExecutor** executor);\n".format
    declared = [
        ("Tanh", "const aclTensor* mine, aclTensor* out"),
        ("Unbuilt", "int a"),
        ("Two", "int a"),
        ("Two", "float a"),
    ]
    (package / "op_api/include/aclnn_mine.h").write_text("".join(header(*each) for each in declared))
    code = """
        x = randn(2)
        apex.npu.operator("Tanh")(mine=x, out=x)
        print(cann.library_of("aclnnTanh"))
        assert "Unbuilt" not in apex.npu.operators()
        with pytest.raises(LookupError, match="declare both"):
            apex.npu.signature("Two")
    """
    assert str(package) in in_new_process(code, ASCEND_CUSTOM_OPP_PATH=f"{tmp_path}/missing::{package}")


def test_library_order(tmp_path, monkeypatch):
    for name in ("custom", "opp/vendors/a", "opp/vendors/b", "opp/vendors/unlisted"):
        (tmp_path / name / "op_api/lib").mkdir(parents=True)
        (tmp_path / name / "op_api/lib/libcust_opapi.so").touch()
    (tmp_path / "opp/vendors/config.ini").write_text("other=a\nload_priority=b,gone,a\n")
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", str(tmp_path / "custom"))
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path / "opp"))
    libraries = _backends.load("ascend").toolkit.libraries()
    assert [Path(library).parents[2].name for library in libraries[:3]] == ["custom", "b", "a"]
    assert libraries[3:8] == [
        f"lib{name}.so"
        for name in ("opapi_math", "opapi_nn", "opapi_transformer", "opapi", "aclnn_ops_infer")
    ]


def test_a_strangers_library_is_skipped(monkeypatch):
    toolkit, stat = _backends.load("ascend").toolkit, Path.stat

    def owned_by_a_stranger(path, **options):
        return os.stat_result(
            [os.getuid() + 1 if index == 4 else field for index, field in enumerate(stat(path, **options))]
        )

    monkeypatch.setattr(Path, "stat", owned_by_a_stranger)
    with pytest.warns(UserWarning, match="belongs to neither this user nor root"):
        assert not any("vendors" in str(path) for path in toolkit.libraries() + toolkit.header_folders())
