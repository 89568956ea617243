"""Two ranks over gloo on loopback give what one process gives.

Each scenario is a function of a device mesh, or of None for the single process.
"""

import contextlib
import datetime
import functools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed._tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from apex import amp
from apex.contrib.clip_grad import clip_grad_norm_
from apex.contrib.layer_norm import FastLayerNorm
from apex.fused_dense import FusedDense, FusedDenseGeluDense
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from apex.transformer.functional import fused_apply_rotary_pos_emb
from apex.transformer.functional.fused_softmax import scaled_upper_triang_masked_softmax

RANKS, WIDTH, LENGTH = 2, 16, 5
OPTIMIZERS = {
    "adam": functools.partial(FusedAdam, lr=0.01, eps=1e-4, weight_decay=0.1),
    "lamb": functools.partial(FusedLAMB, lr=0.01, eps=1e-4, max_grad_norm=0.1),
    "sgd": functools.partial(FusedSGD, lr=0.1, momentum=0.9),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = FusedLayerNorm(WIDTH, memory_efficient=True), FusedRMSNorm(WIDTH)
        self.qkv, self.mlp = FusedDense(WIDTH, 3 * WIDTH), FusedDenseGeluDense(WIDTH, 21, WIDTH)

    def forward(self, x):  # [batch, sequence, width]
        freqs = torch.outer(torch.arange(LENGTH), torch.linspace(0, 1, WIDTH))[:, None, None]
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, WIDTH)).transpose(0, 1)
        q, k, v = fused_apply_rotary_pos_emb(qkv, freqs).permute(2, 1, 0, 3)
        x = x + scaled_upper_triang_masked_softmax(q @ k.mT, None, 0.25) @ v
        return x + self.mlp(self.norm2(x))


def transformer(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        Block(), Block(), FastLayerNorm(WIDTH), FusedDense(WIDTH, 1)
    )  # rank 1's shard is empty


def loss_of(model, mesh, step):
    batch = torch.randn(4, LENGTH, WIDTH, generator=torch.Generator().manual_seed(step))
    if mesh is not None:
        batch = batch.chunk(RANKS)[mesh.get_rank()]
    return (model(batch).float() - batch[..., :1]).square().mean()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def train(model, optimizer, loss):
    optimizer, norms = OPTIMIZERS[optimizer](model.parameters()), []
    for step in range(4):
        optimizer.zero_grad()
        loss(step).backward()
        norms.append(whole(clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
    return norms, [whole(parameter) for parameter in model.parameters()]


def ddp(mesh, optimizer):
    model = transformer()
    if mesh is not None:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return train(model, optimizer, lambda step: loss_of(model, mesh, step))


def fsdp(mesh, optimizer):
    model = transformer()
    if mesh is not None:
        for module in (model[0], model[1], model):
            fully_shard(module, mesh=mesh)
    return train(model, optimizer, lambda step: loss_of(model, mesh, step))


def fsdp_in_bfloat16(mesh):
    model = transformer()
    if mesh is not None:
        for module in (model[0], model[1], model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return train(model, "sgd", lambda step: loss_of(model, mesh, step))


def ddp_with_amp(mesh, level):
    """Ranks start from different weights, and accumulate under `no_sync`."""
    model = transformer(seed=0 if mesh is None else mesh.get_rank())
    model, optimizer = amp.initialize(
        model, OPTIMIZERS["sgd"](model.parameters()), opt_level=level, max_loss_scale=256
    )
    if mesh is not None:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in range(6):
        last = step % 3 == 2
        unsynchronized = contextlib.nullcontext() if mesh is None or step % 3 else model.no_sync()
        with unsynchronized, amp.scale_loss(loss_of(model, mesh, step) / 30, optimizer) as scaled:
            scaled.backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()
    return [master.detach() for master in amp.master_params(optimizer)]


def sequence_parallel(mesh, optimizer):
    torch.manual_seed(0)
    model = nn.ModuleDict({"layer": FusedLayerNorm(WIDTH), "rms": FusedRMSNorm(WIDTH)})
    if mesh is not None:
        parallelize_module(model, mesh, {name: SequenceParallel(use_local_output=True) for name in model})

    def loss(step):
        x, target = torch.randn(2, 3, 6, WIDTH, generator=torch.Generator().manual_seed(step))
        if mesh is not None:
            x, target = (tensor.chunk(RANKS, 1)[mesh.get_rank()] for tensor in (x, target))
        return (model["rms"](model["layer"](x)) - target).square().sum()

    return train(model, optimizer, loss)


def dtensor_norm(mesh, make_norm, placement, weight_placement=None, compiled=False):
    torch.manual_seed(0)
    norm, (input, grad) = make_norm(), torch.randn(2, 3, 1, 7, WIDTH)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    if mesh is not None:
        for name, parameter in list(norm.named_parameters()):
            setattr(
                norm,
                name,
                nn.Parameter(distribute_tensor(parameter, mesh, [weight_placement or Replicate()])),
            )
        grad = distribute_tensor(grad, mesh, [Replicate()])
        if placement.is_partial():
            input = DTensor.from_local(input / RANKS, mesh, [placement])
        else:
            input = distribute_tensor(input, mesh, [placement])
        if compiled:
            norm = torch.compile(norm, backend="aot_eager", fullgraph=True)
    output = norm(input.requires_grad_())
    if mesh is not None:
        stays = placement.is_shard() and placement.dim < 4 - len(getattr(norm, "normalized_shape", [WIDTH]))
        assert output.placements == (placement if stays else Replicate(),)
        grad = grad.redistribute(mesh, output.placements)
    gradients = torch.autograd.grad(output, (input, *norm.parameters()), grad)
    return [whole(tensor) for tensor in (output, *gradients)]


def sharded_rows_need_no_communication(mesh):
    if mesh is None:
        return 0
    from torch.distributed.tensor.debug import CommDebugMode

    norm = distribute_module(FusedLayerNorm(WIDTH), mesh)
    input = distribute_tensor(torch.randn(6, WIDTH), mesh, [Shard(0)]).requires_grad_()
    with CommDebugMode() as mode:
        output = FusedLayerNormAffineFunction.apply(input, norm.weight, norm.bias, (WIDTH,), 1e-5)
        output.backward(output.detach())
    assert norm.weight.grad.placements == (Partial(),)
    with pytest.raises(RuntimeError, match="the input is a DTensor, so weight must be one too"):
        FusedLayerNorm(WIDTH)(input)
    return mode.get_total_counts()


def scenario(function, *args, tolerance=1e-5, **kwargs):
    return lambda mesh: function(mesh, *args, **kwargs), tolerance


SCENARIOS = {
    **{f"{f.__name__}-{name}": scenario(f, name) for f in (ddp, fsdp, sequence_parallel) for name in OPTIMIZERS},
    "fsdp-bfloat16": scenario(fsdp_in_bfloat16, tolerance=3e-2),
    "ddp-O1": scenario(ddp_with_amp, "O1", tolerance=1e-4),
    "ddp-O2": scenario(ddp_with_amp, "O2", tolerance=5e-4),
    "dtensor-uneven-rows": scenario(dtensor_norm, lambda: FusedLayerNorm(WIDTH), Shard(2)),
    "dtensor-empty-shard": scenario(dtensor_norm, lambda: FusedRMSNorm(WIDTH), Shard(1)),
    "dtensor-efficient": scenario(dtensor_norm, lambda: FastLayerNorm(WIDTH, memory_efficient=True), Shard(0)),
    "dtensor-no-weight": scenario(dtensor_norm, lambda: FusedRMSNorm(WIDTH, elementwise_affine=False), Shard(0)),
    "dtensor-replicated": scenario(dtensor_norm, lambda: FusedLayerNorm(WIDTH), Replicate()),
    "dtensor-partial": scenario(dtensor_norm, lambda: FusedLayerNorm(WIDTH), Partial()),
    "dtensor-split-row": scenario(dtensor_norm, lambda: FusedLayerNorm((7, WIDTH)), Shard(2)),
    "dtensor-sharded-weight": scenario(dtensor_norm, lambda: FusedLayerNorm(WIDTH), Shard(0), Shard(0)),
    "dtensor-compiled": scenario(dtensor_norm, lambda: FusedLayerNorm(WIDTH), Shard(2), compiled=True),
    "dtensor-no-communication": scenario(sharded_rows_need_no_communication),
}  # fmt: skip


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=2)
    )
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.save({name: run(mesh) for name, (run, _) in SCENARIOS.items()}, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_match_one_process(name, ranks):
    run, tolerance = SCENARIOS[name]
    torch.testing.assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][name], run(None), rtol=tolerance, atol=tolerance)
