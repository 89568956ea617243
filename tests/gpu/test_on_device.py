"""What only a real GPU can show: streams, graphs, several devices and host syncs."""

import pytest
import torch
from mla_reference import problem

from apex.fused_dense import FusedDenseGeluDense
from apex.mla import mla_preprocess
from apex.normalization import FusedLayerNorm
from apex.transformer.functional import fused_apply_rotary_pos_emb_thd
from apex.transformer.functional.fused_softmax import scaled_upper_triang_masked_softmax

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def every_kernel(device):
    """An input, and a function that takes it through every family, forward and backward."""
    torch.manual_seed(0)
    x = torch.randn(512, 1, 128, 128).to(device, torch.bfloat16)
    norm, mlp = FusedLayerNorm(128).to(x), FusedDenseGeluDense(128, 256, 128).to(x)
    bounds, freqs = torch.tensor([0, 100, 512]).to(device), torch.randn(512, 1, 1, 128).to(device)
    mla = problem(1, 1).on(device)

    def step():
        leaf = x.detach().requires_grad_()
        y = scaled_upper_triang_masked_softmax(mlp(norm(leaf)), None, 0.5)
        y = fused_apply_rotary_pos_emb_thd(y[:, 0], bounds, freqs)
        gradients = torch.autograd.grad(y, [leaf, *norm.parameters(), *mlp.parameters()], x[:, 0])
        return y.detach(), *gradients, mla_preprocess(**mla)[0]

    return x, step


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def test_nothing_waits_for_the_device_and_each_run_gives_the_same_bits():
    _, step = every_kernel("cuda")
    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(again, first)


def test_a_captured_graph_replays_on_new_values():
    """Capture runs on a stream of its own, so this also fails if a launch ignores the current stream."""
    x, step = every_kernel("cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    x.neg_()
    graph.replay()
    assert_same_bits(captured, step())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_their_tensors_device():
    assert_same_bits(every_kernel("cuda:1")[1](), every_kernel("cuda:0")[1]())
    assert torch.cuda.current_device() == 0
