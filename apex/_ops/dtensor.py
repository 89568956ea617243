"""Runs a row-wise op on each rank's part of a DTensor. Imported only once a DTensor has been seen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed._tensor import DTensor, Partial, Replicate  # the one path that torch 2.4 has too


def map_rows(
    function: Callable[..., Tensor], input: Any, row_dims: int, **parameters: Tensor | None
) -> Tensor:
    """`function(local rows, *whole parameters)`, as a DTensor of the input's shape.

    Shards of the first `row_dims` dimensions stay where they are, and a parameter's gradient is then a
    partial sum, as with torch's own norms. Any other placement is gathered first.
    """
    mesh = input.device_mesh
    replicated = [Replicate()] * mesh.ndim
    placements = [p if getattr(p, "dim", row_dims) < row_dims else Replicate() for p in input.placements]
    grad_placements = [p if p.is_replicate() else Partial() for p in placements]

    def local(tensor: Any, placements: list[Any], grad_placements: list[Any]) -> Tensor:
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(mesh, placements)
        return tensor.to_local(grad_placements=grad_placements)

    for name, parameter in parameters.items():
        if parameter is not None and not (isinstance(parameter, DTensor) and parameter.device_mesh == mesh):
            raise RuntimeError(f"the input is a DTensor, so {name} must be one too, on the same device mesh")
    whole = [None if p is None else local(p, replicated, grad_placements) for p in parameters.values()]
    output = function(local(input, placements, placements), *whole)
    stride = torch.empty(input.shape, device="meta").stride()
    return DTensor.from_local(output, mesh, placements, run_check=False, shape=input.shape, stride=stride)
