"""The kernels on lists, compiled for GPUs that are not here, and their table."""

import re

import pytest
import torch
from gpu.absent_gpu import MODELS, launches
from torch import bfloat16, float16, float32

from apex._backends import triton as backend
from apex._backends.triton import tensor_list

OPTIONS = 1, 0.9, 0.999, 1e-8, 0.1, True, True


def lists(*dtypes, count=3):
    return [
        [torch.empty(5000 * count, dtype=dtype, device="meta")] * count if dtype else [] for dtype in dtypes
    ]


def one(dtype=float32):
    return torch.empty(1, dtype=dtype, device="meta")


def adam(count=3):
    backend.multi_tensor_adam(*lists(*[float32] * 4, None, None, count=count), *[None] * 4, 0.1, *OPTIONS)


def capturable_adam():
    tensors = lists(float16, float32, float32, float32, float16, float16)
    backend.multi_tensor_adam(*tensors, one(), one(), one(), one(torch.int32), 1.0, *OPTIONS)


def lamb():
    grads, *state = lists(bfloat16, bfloat16, float32, float32)
    norms = backend.multi_tensor_lamb_moments(grads, *state, one(), *OPTIONS, True)
    backend.multi_tensor_lamb_update(*state, norms[0], 0.1, *OPTIONS)


def sgd():
    tensors = lists(float16, float32, float32, float16)
    backend.multi_tensor_sgd(*tensors, one(torch.int32), 1.0, 0.1, 0.9, 0.0, 0.1, True, False, False)


def clip():
    (grads,) = lists(bfloat16)
    backend.multi_tensor_l2norm(grads)
    backend.multi_tensor_scale(grads, grads, one(torch.int32), one(), 1.0)


CALLS = adam, capturable_adam, lamb, sgd, clip


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("call", CALLS)
def test_compiles_with_wide_accesses_and_no_spills(call, model):
    for launched in launches(call, model):
        assert not re.search(r"tt\.atomic|inline_asm", launched.kernel.asm["ttir"])
        if model == "sm_90" and launched.name != "_finish_norms":
            assert launched.spilled_bytes() == 0
            assert launched.bytes_loaded(128) > 0
            aligned_loop = launched.kernel.asm["ttgir"].split("scf.for")[1]
            assert "convert_layout" not in aligned_loop.split("scf.if")[0]


def test_any_number_of_tensors_is_one_launch_of_one_kernel():
    kernels = [[launched.kernel for launched in launches(lambda n=n: adam(n))] for n in (1, 16, 1000)]
    assert len(kernels[0]) == 1 and kernels[0] == kernels[1] == kernels[2]


def test_the_table_that_a_captured_graph_builds_keeps_all_bits():
    words = [0, 2**47 + 1, 2**62 + 3]
    assert tensor_list._as_arguments(words, torch.device("cpu")).tolist() == words
