"""DeepSpeed 0.19 on its CPU accelerator."""

import os

import harness
import torch
from torch import nn

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed

# One rank needs no shared-memory all-reduce, which would take half a minute to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

if harness.WITH_APEX:
    from apex.normalization import FusedLayerNorm as LayerNorm
    from apex.optimizers import FusedAdam
else:
    from torch.nn import LayerNorm
    from torch.optim import AdamW as FusedAdam


def train(optimizer_class, dtype, **config):
    model = nn.Sequential(nn.Linear(16, 32), LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
    optimizer = optimizer_class(model.parameters(), lr=1e-2, weight_decay=0.1, eps=1e-3)
    config |= {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    input, losses = torch.randn(8, 16), []
    for _ in range(8):
        loss = (engine(input.to(dtype)).float() - input[:, :4]).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return {"losses": losses, "weights": {name: x.float() for name, x in model.state_dict().items()}}


def bfloat16():
    return train(torch.optim.AdamW, torch.bfloat16, bf16={"enabled": True})


def bfloat16_fused_adam():
    return train(FusedAdam, torch.bfloat16, bf16={"enabled": True})


def zero_fused_adam():
    zero = {"stage": 2, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    return train(
        FusedAdam,
        torch.bfloat16,
        bf16={"enabled": True},
        zero_optimization=zero,
        zero_allow_untested_optimizer=True,
    )


harness.start_one_rank()
harness.run(bfloat16, bfloat16_fused_adam, zero_fused_adam)
