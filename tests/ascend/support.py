"""Runs the layers on an emulated NPU and on the CPU."""

import textwrap
from pathlib import Path

import cann
import torch
from layer_cases import CASES

import apex._ops.weight_grad  # noqa: F401  (registers its op)

ROOT = Path(__file__).resolve().parents[2]


def randn(*shape, dtype=torch.float32, device="npu"):
    return torch.randn(shape).to(dtype).to(device)


def prepare(case, device, dtype=torch.float32, transform=lambda tensor: tensor):
    """A function that runs a case forward and backward, and returns its output and gradients."""
    module = case.module(dtype, device)
    inputs = [transform(x.detach()).requires_grad_(x.requires_grad) for x in case.inputs(dtype, device)]
    leaves = [tensor for tensor in (*inputs, *module.parameters()) if tensor.requires_grad]
    shape = module(*inputs).shape
    grad = transform(torch.linspace(-1, 1, shape.numel()).view(shape).to(device, dtype))

    def run():
        output = module(*inputs)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    return run


def assert_matches_cpu(name, results):
    for result, expected in zip(results, prepare(CASES[name], "cpu", torch.float64)(), strict=True):
        torch.testing.assert_close(
            result.cpu(), expected.float(), rtol=1e-5, atol=2e-5, msg=lambda m: f"{name}: {m}"
        )


def assert_nothing_leaked():
    """ATB's context and operations are left out, since they are kept for later calls."""
    live = cann.live()
    assert live["descriptors"] == live["executors"] == 0


def in_new_process(code, **settings):
    """For what is fixed when a process starts, or spoils it."""
    preamble = f"""
        import sys, warnings
        warnings.filterwarnings("error", "apex runs unfused on npu")
        sys.path.append({str(ROOT / "tests")!r})
        import pytest, torch, torch_npu, cann, apex.npu
        from ascend.support import *
    """
    return cann.run_python(textwrap.dedent(preamble) + textwrap.dedent(code), **settings)
