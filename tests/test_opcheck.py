"""`torch.library.opcheck` of every op: what its schema, fake and derivative declare is what it does."""

import pytest
import torch
from op_samples import OP_NAMES, samples
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from apex._ops import dense, norm, rope, softmax

DIFFERENTIABLE = {op.name for op in (dense.dense, norm.norm, rope.rope, rope.rope_2d, softmax.softmax)}


def one_sample_per_variant(name):
    """A variant is a choice of flags, modes and optional tensors."""

    def variant(arguments):
        return str(
            [type(x) if isinstance(x, Tensor | float | torch.dtype) else x for x in tree_leaves(arguments)]
        )

    return {variant(arguments): arguments for arguments in samples()[name]}.values()


def transposed(tensor):
    """The same values, with the first dimension innermost."""
    return tensor.movedim(0, -1).contiguous().movedim(-1, 0) if tensor.dim() > 1 else tensor


def check(name, arguments, device, layout, utilities):
    def prepare(tensor):
        tensor = layout(tensor.to(device, copy=True))
        return tensor.requires_grad_(name in DIFFERENTIABLE and tensor.is_floating_point())

    op = getattr(torch.ops.apex, name).default
    torch.library.opcheck(op, tree_map_only(Tensor, prepare, arguments), test_utils=utilities)


@pytest.mark.parametrize("name", OP_NAMES)
def test_each_back_end_keeps_to_the_schema_and_the_fake(target, name):
    for index, arguments in enumerate(one_sample_per_variant(name)):
        layout = transposed if index % 2 == 0 and name != "mla_preprocess" else Tensor.contiguous
        check(name, arguments, target.device, layout, ("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", OP_NAMES)
def test_autograd_and_compilation(name):
    for arguments in list(one_sample_per_variant(name))[-2:]:
        utilities = "test_autograd_registration", "test_aot_dispatch_dynamic"
        check(name, arguments, "cpu", Tensor.contiguous, utilities)
