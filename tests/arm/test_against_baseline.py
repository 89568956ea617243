"""Every op gives on NEON what it gives on x86's baseline."""

import pytest
import torch
from op_samples import OP_NAMES, samples
from torch.utils._pytree import tree_leaves, tree_map_only

from apex._backends.cpu import library


def outcome(name, arguments):
    """What the op returned, and what it left in its arguments."""
    arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
    results = getattr(torch.ops.apex, name)(*arguments)
    return [leaf for leaf in tree_leaves((results, arguments)) if isinstance(leaf, torch.Tensor)]


@pytest.fixture(scope="module")
def expected():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "kernels", None)
        patch.setattr(library, "isa", None)
        library.select("baseline")
        return {name: [outcome(name, arguments) for arguments in samples()[name]] for name in OP_NAMES}


@pytest.mark.parametrize("name", OP_NAMES)
def test_same_as_baseline(expected, target, name):
    for arguments, tensors in zip(samples()[name], expected[name], strict=True):
        for got, wanted in zip(outcome(name, arguments), tensors, strict=True):
            # NEON fuses each multiplication with its addition, so the last place may differ.
            step = torch.finfo(got.dtype).eps * 2 if got.is_floating_point() else 0
            scale = wanted.abs().nan_to_num(0, 0).max().item() if step and wanted.numel() else 0
            torch.testing.assert_close(
                got, wanted, rtol=0, atol=1 if got.dtype == torch.int8 else step * scale, equal_nan=True
            )
