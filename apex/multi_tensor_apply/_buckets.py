"""Sorts tensors into buckets that one op call can take, and reaches the shards of DTensors."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apex._ops import multi_tensor
from apex._ops.tensor_list import are_plain_types, as_uniform, device_of, dtype_of


def _is_dtensor(tensor: Tensor) -> bool:
    # Importing the class to ask would add most of a second to `import apex`.
    return hasattr(type(tensor), "device_mesh") and hasattr(type(tensor), "to_local")


class Bucket(NamedTuple):
    """What the tensors of one bucket have in common. `mesh` is None unless they are DTensors."""

    device: torch.device
    dtype: torch.dtype
    mesh: Any = None
    placements: tuple[Any, ...] = ()

    def shards(self, tensors: list[Tensor]) -> list[Tensor]:
        """This rank's part of each tensor. One placed otherwise, like a partial gradient, yields a copy."""
        if self.mesh is None:
            return tensors
        dtensors: list[Any] = tensors
        for tensor in dtensors:
            if not _is_dtensor(tensor):
                raise RuntimeError("a DTensor's gradient and optimizer state must be DTensors too")
        return [
            (t if t.placements == self.placements else t.redistribute(placements=self.placements)).to_local()
            for t in dtensors
        ]

    def whole_norms(self, norms: Tensor) -> Tensor:
        """The norms of whole tensors, given those of this rank's shards."""
        sharded_dims = [dim for dim, placement in enumerate(self.placements) if not placement.is_replicate()]
        if not sharded_dims:
            return norms
        squares = norms.square().to(self.mesh.device_type)  # FSDP2 can keep shards on the CPU
        for dim in sharded_dims:
            torch.distributed.all_reduce(squares, group=self.mesh.get_group(dim))
        return squares.sqrt().to(norms.device)


def bucket_of(tensor: Any) -> Bucket:
    if _is_dtensor(tensor):
        return Bucket(tensor.device, tensor.dtype, tensor.device_mesh, tuple(tensor.placements))
    return Bucket(tensor.device, tensor.dtype)


def sort_into_buckets(tensors: list[Tensor]) -> dict[Bucket, list[Tensor]]:
    if torch.compiler.is_dynamo_compiling() or not are_plain_types(tensors):
        keys: Iterable[tuple[Any, ...]] = [tuple(bucket_of(tensor)) for tensor in tensors]
    elif tensors and (uniform := as_uniform(tensors)):
        return {bucket_of(tensors[0]): uniform}
    else:
        keys = zip(map(device_of, tensors), map(dtype_of, tensors), strict=True)
    buckets = defaultdict(list)
    for key, tensor in zip(keys, tensors, strict=True):
        buckets[key].append(tensor)
    return {Bucket(*key): members for key, members in buckets.items()}


def total_norm(buckets: dict[Bucket, list[Tensor]]) -> Tensor:
    """The 2-norm of all elements on all ranks, as a 0-d tensor on the first bucket's device."""
    device = next(iter(buckets)).device
    norms = []
    for bucket, tensors in buckets.items():
        if any(placement.is_partial() for placement in bucket.placements):
            from torch.distributed._tensor import Replicate  # loaded already, since a DTensor exists

            summed = tuple(Replicate() if p.is_partial() else p for p in bucket.placements)
            bucket = bucket._replace(placements=summed)
        norms.append(bucket.whole_norms(multi_tensor.l2norm(bucket.shards(tensors))).to(device))
    return torch.linalg.vector_norm(norms[0] if len(norms) == 1 else torch.cat(norms))
