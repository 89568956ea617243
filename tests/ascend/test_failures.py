"""Every way in which a call can fail raises a clear error and leaks nothing."""

import cann
import pytest
import torch

import apex.npu
from ascend.support import assert_nothing_leaked, in_new_process, randn

ops = torch.ops.apex


@pytest.fixture
def rms_norm():
    """A call that must work again after the test."""
    x, weight = randn(4, 32), randn(32)

    def call():
        return ops.norm(x, weight, None, [32], 1e-5, True, torch.float32)[0]

    expected = call().cpu()
    yield call
    assert_nothing_leaked()
    assert torch.equal(call().cpu(), expected)


def test_refusal_in_phase_one(rms_norm):
    message = "aclnnRmsNormGetWorkspaceSize failed with status 561002: .*injected"
    with (
        cann.failing("aclnnRmsNormGetWorkspaceSize", cann.TILING),
        pytest.raises(RuntimeError, match=message),
    ):
        rms_norm()


def test_refusal_carries_the_message_of_cann(rms_norm):
    with pytest.raises(
        RuntimeError, match=r"aclnnAbsGetWorkspaceSize failed with status 161002: .*out has shape \[3\]"
    ):
        apex.npu.operator("Abs")(randn(2), randn(3))


def test_refusal_of_a_scalar_that_does_not_convert(rms_norm):
    with pytest.raises(RuntimeError, match="status 161002"):
        apex.npu.operator("LinalgVectorNorm")(randn(2), 1j, [0], True, torch.float32, randn(1))


@pytest.mark.parametrize("created", range(4))
def test_descriptor_cannot_be_created(rms_norm, created):
    with (
        cann.failing("aclCreateTensor", after=created),
        pytest.raises(RuntimeError, match="aclCreateTensor failed"),
    ):
        rms_norm()


@pytest.mark.parametrize(
    ("function", "created"), [("aclCreateTensor", 1), ("aclCreateTensorList", 0), ("aclCreateTensor", 2)]
)
def test_list_cannot_be_created(rms_norm, function, created):
    parts, out = [randn(2), randn(2)], randn(4)
    with cann.failing(function, after=created), pytest.raises(RuntimeError, match=f"{function} failed"):
        apex.npu.operator("Cat")(parts, 0, out)


def test_workspace_cannot_be_allocated(rms_norm):
    x = randn(2)
    with cann.oversized_workspace():
        for call in (rms_norm, lambda: apex.npu.operator("Abs")(x, x)):
            with pytest.raises(RuntimeError, match="NPU out of memory"):
                call()


def test_output_cannot_be_allocated(rms_norm):
    x = randn(1, 32).expand(2**33, 32)
    with pytest.raises(RuntimeError, match="NPU out of memory"):
        ops.norm(x, None, None, [32], 1e-5, False, torch.float32)


def test_storage_was_freed(rms_norm):
    """As FSDP frees a parameter's."""
    x, weight = randn(4, 32), randn(32)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="needs 128 bytes, but its storage has 0"):
        ops.norm(x, weight, None, [32], 1e-5, True, torch.float32)


@pytest.mark.parametrize("queue", [0, 1, 2])
def test_each_phase_and_a_missing_symbol(queue):
    code = f"""
        import time
        x, weight = randn(4, 32), randn(32)
        call = lambda rms=True: torch.ops.apex.norm(x, weight, None, [32], 1e-5, rms, torch.float32)[0]
        expected = call().cpu()

        with pytest.raises(RuntimeError, match="aclnnLayerNorm is not in this CANN installation. Searched:(.|\\n)*libopapi_nn.so"):
            call(rms=False)
        with cann.failing("aclnnRmsNormGetWorkspaceSize"), pytest.raises(RuntimeError, match="status 361001"):
            call()
        assert torch.equal(call().cpu(), expected)

        # The launches behind the one that fails are dropped.
        with pytest.raises(RuntimeError, match="(?s)aclnnRmsNorm.*injected"):
            with cann.slow_launches(), cann.failing("aclnnRmsNorm"):
                call(), call(), call()
                torch.npu.synchronize()
        deadline = time.monotonic() + 20  # a thread of torch_npu's releases them
        while any(cann.live().values()) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert_nothing_leaked()
        assert {queue} or torch.equal(call().cpu(), expected)
    """
    in_new_process(code, hide=["aclnnLayerNorm", "aclnnFastLayerNorm"], TASK_QUEUE_ENABLE=queue)
