"""Valid arguments for every `torch.ops.apex` op, recorded while the public interface runs."""

import functools
from collections import defaultdict

import torch
from fused_weight_gradient_mlp_cuda import wgrad_gemm_accum_fp32
from layer_cases import FUNCTIONS, MODULES
from mla_reference import problem
from optimizer_cases import OPTIMIZERS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from apex.contrib.clip_grad import clip_grad_norm_
from apex.mla import mla_preprocess

# mla_preprocess_backward only ever raises.
OP_NAMES = sorted(
    {name[len("apex::") :] for name in torch._C._dispatch_get_all_op_names() if name.startswith("apex::")}
    - {"mla_preprocess_backward"}
)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "apex":
            copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), args)
            self.calls[op._opname].append(copies)
        return op(*args, **(kwargs or {}))


def _use_everything(dtype):
    for case in (MODULES | FUNCTIONS).values():
        output = case.module(dtype)(*case.inputs(dtype))
        output.backward(torch.randn_like(output))
    wgrad_gemm_accum_fp32(torch.randn(5, 8, dtype=dtype), torch.randn(5, 3, dtype=dtype), torch.randn(3, 8))
    for make_optimizer in OPTIMIZERS.values():
        params = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 7), (21,), ())]
        optimizer = make_optimizer(params)
        for _ in range(2):
            for param in params:
                param.grad = torch.randn_like(param)
            clip_grad_norm_(params, 1.0)
            optimizer.step()
    for mode in range(4) if dtype != torch.float32 else ():
        mla_preprocess(**problem(mode, (mode + (dtype == torch.float16)) % 4, dtype, block_size=16).on("cpu"))


@functools.cache
def samples():
    """A list of argument tuples for each op's name, on the CPU. Callers must not write to them."""
    with torch.random.fork_rng(devices=[]), _Recorder() as recorder:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            _use_everything(dtype)
    assert sorted(recorder.calls) == OP_NAMES, "an op is not reached from _use_everything"
    return recorder.calls
