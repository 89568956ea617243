"""What a long job does to the ops: calls them from threads and forked workers, and very many times."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layer_cases import CASES
from op_samples import OP_NAMES, samples
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from apex.fused_dense import FusedDenseGeluDense
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from apex.transformer.functional import fused_apply_rotary_pos_emb
from apex.transformer.functional.fused_softmax import scaled_masked_softmax
from benchmarks.memory import resident_bytes


def call_every_op(device):
    """The results and written arguments of one call of each op."""
    results = []
    for name in OP_NAMES:
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), samples()[name][-1])
        results += tree_leaves((getattr(torch.ops.apex, name)(*arguments), arguments))
    return [result.cpu() for result in results if isinstance(result, Tensor)]


def train(seed, device="cpu", rows=512):
    """Two steps on tensors large enough for the CPU kernels to use several threads."""
    generator = torch.Generator().manual_seed(seed)
    norm, mlp = FusedLayerNorm(128, device=device), FusedDenseGeluDense(128, 256, 128, device=device)
    parameters = [*norm.parameters(), *mlp.parameters()]
    for parameter in parameters:
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 4)
    x, freqs = (torch.randn(rows, 1, 1, 128, generator=generator).to(device) for _ in range(2))
    optimizer = FusedAdam(parameters)
    for _ in range(2):
        optimizer.zero_grad()
        output = scaled_masked_softmax(fused_apply_rotary_pos_emb(mlp(norm(x)), freqs), None, 0.1)
        output.backward(x)
        optimizer.step()
    return [tensor.detach().cpu() for tensor in (output, *parameters)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_several_threads_at_once(target, two_threads):
    rows, start = 8 if target.name in ("triton", "npu") else 512, threading.Barrier(3)

    def work(seed):
        return train(seed, target.device, rows), call_every_op(target.device)

    def work_together(seed):
        start.wait()
        return work(seed)

    expected = [work(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert_same_bits(list(pool.map(work_together, range(3))), expected)


def work_in_a_worker(seeds):
    return [tensor.tolist() for tensor in train(seeds[0])[:3] + call_every_op("cpu")[:8]]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_after_the_thread_pool_has_run(two_threads):
    """An OpenMP pool does not survive a fork: a child that used more than one thread would hang."""
    train(0)
    loader = DataLoader(
        range(2), num_workers=1, collate_fn=work_in_a_worker, multiprocessing_context="fork", timeout=60
    )
    from_the_worker = list(loader)
    torch.set_num_threads(1)  # as in a worker
    assert from_the_worker == [work_in_a_worker([seed]) for seed in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_no_tensor_outlives_its_call(name):
    """With the collector off, so that a reference cycle fails too."""
    module, inputs = CASES[name].module(), CASES[name].inputs()
    gc.disable()
    try:
        output = module(*inputs)
        output.backward(torch.ones_like(output))
        references = [weakref.ref(tensor.untyped_storage()) for tensor in (output, *inputs)]
        del output, inputs
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_memory_stays_flat_over_100_000_calls():
    """A leak of 16 bytes a call would show, or of one small tensor at each call of one op."""
    calls = [
        (getattr(torch.ops.apex, name), tree_map_only(Tensor, Tensor.clone, samples()[name][-1]))
        for name in OP_NAMES
    ]
    module, (input,) = CASES["FusedLayerNorm"].module(), CASES["FusedLayerNorm"].inputs()
    grad = torch.ones_like(input)

    def run(count):
        for _ in range(count // (len(calls) + 2) + 1):
            for op, arguments in calls:
                op(*arguments)
            module(input).backward(grad)
        gc.collect()
        return resident_bytes()

    before = run(2_000)
    assert run(100_000) - before < 2**20
