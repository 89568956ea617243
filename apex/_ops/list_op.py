"""Ops on lists of tensors, and how the lists are cut into batches that a kernel can take.

A batch has one dtype per list. The tensors at one index, a *row*, fill their memory without gaps and in
the same order, so a kernel needs only an address each and one length. Unlike elsewhere, they may be empty.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from apex import _backends
from apex._backends import portable
from apex._ops.checks import check_float, check_shape, check_writable, shape_error
from apex._ops.op import Op, is_plain, needs_formula
from apex._ops.tensor_list import are_plain_types, as_uniform, dtype_of, extent

_VERSIONS_TAKE_LISTS = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 5)


def _is_dense_row(row: Sequence[Tensor]) -> bool:
    extents = set(map(extent, row))
    return len(extents) == 1 and None not in extents


def _is_one_batch(lists: Sequence[Sequence[Tensor]]) -> bool:
    first, *others = map(as_uniform, {id(tensors): tensors for tensors in lists if tensors}.values())
    return first is not None and all(
        other is not None and other[0].device == first[0].device and other.extents == first.extents
        for other in others
    )


class ListOp(Op):
    """An op that is not differentiable, on lists of equal length whose rows are independent.

    The schema has the lists first, then tensors of one element, then numbers. Lists named in `optional`
    may be empty. The result, and an argument named `per_row`, have a last dimension that counts the rows.
    """

    def __init__(
        self,
        schema: str,
        fake: Callable[..., Any] = lambda *args: None,
        optional: Sequence[str] = (),
        per_row: str | None = None,
    ) -> None:
        super().__init__(schema, self._check, fake)
        self.optional, self.per_row = optional, per_row
        arguments = self.overload._schema.arguments
        self.list_count = sum(isinstance(argument.type, torch.ListType) for argument in arguments)
        self.written = [i for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.overload(*args)
        lists = args[: self.list_count]
        samples = [tensors[0] for tensors in lists if tensors] + [*args[self.list_count : self.tensor_count]]
        if is_plain(samples) and all(map(are_plain_types, lists)):
            return self.kernel(*args)
        return self._dispatch(args)

    def kernel(self, *args: Any) -> Any:
        self._check_counts(args)
        is_batch = _is_one_batch(args[: self.list_count])
        if not is_batch:
            self._check_rows(args)
        self._check_scalars(args)

        with torch.no_grad():
            if is_batch:
                result = getattr(self.select_backend(args), self.name)(*args)
            else:
                result = self._run_in_batches(args)
        for position in self.written:
            if args[position] is not None:
                mark_written(args[position] if position < self.list_count else [args[position]])
        return result

    def formula(self, *args: Any) -> Any:
        with torch.no_grad():
            return super().formula(*args)

    def select_backend(self, args: tuple[Any, ...]) -> Any:
        if any(tensors and tensors[0].dtype is torch.float64 for tensors in args[: self.list_count]):
            return portable
        return _backends.by_device[args[0][0].device]

    def _run_in_batches(self, args: tuple[Any, ...]) -> Tensor | None:
        batches: dict[Any, list[int]] = defaultdict(list)
        for index, row in enumerate(zip(*filter(None, args[: self.list_count]), strict=True)):
            # A row that needs copies goes alone, so that only one row's copies exist at a time.
            batches[tuple(map(dtype_of, row)) if _is_dense_row(row) else index].append(index)

        results = [self._run_rows(args, rows, isinstance(key, int)) for key, rows in batches.items()]
        if len(results) == 1 or results[0] is None:
            return results[0]
        order = [index for rows in batches.values() for index in rows]
        columns = dict(zip(order, torch.cat(results, -1).unbind(-1), strict=True))
        return torch.stack([columns[index] for index in range(len(order))], -1)

    def _run_rows(self, args: tuple[Any, ...], rows: list[int], through_copies: bool) -> Any:
        lists = [[tensors[index] for index in rows] if tensors else [] for tensors in args[: self.list_count]]
        batch = [*lists, *args[self.list_count :]]
        if self.per_row is not None and len(rows) < len(args[0]):
            position = self.tensor_names.index(self.per_row)
            if args[position] is not None:  # an index tensor would cost a device a sync
                batch[position] = torch.stack([args[position][index] for index in rows])
        if through_copies:
            batch[: self.list_count] = [[_contiguous(tensor) for tensor in tensors] for tensors in lists]
        result = getattr(self.select_backend(tuple(batch)), self.name)(*batch)
        if through_copies:
            for tensors, copies in ((lists[i], batch[i]) for i in self.written if i < self.list_count):
                if tensors and copies[0] is not tensors[0]:
                    tensors[0].copy_(copies[0])
        return result

    def _check(self, *args: Any) -> None:
        self._check_counts(args)
        self._check_rows(args)
        self._check_scalars(args)

    def _check_counts(self, args: tuple[Any, ...]) -> None:
        first = self.tensor_names[0]
        if not args[0]:
            raise RuntimeError(f"{first} is empty, but must hold a tensor")
        for name, tensors in zip(self.tensor_names, args[: self.list_count], strict=False):
            if len(tensors) != len(args[0]) and (tensors or name not in self.optional):
                raise RuntimeError(
                    f"{name} has {len(tensors)} tensors, but must have {len(args[0])} like {first}"
                )

    def _check_rows(self, args: tuple[Any, ...]) -> None:
        names = [(i, name) for i, name in enumerate(self.tensor_names[: self.list_count]) if args[i]]
        for index, first in enumerate(args[0]):
            row = [args[position][index] for position, _ in names]
            for (position, name), tensor in zip(names, row, strict=True):
                check_float(f"{name}[{index}]", tensor.dtype)
                self._check_place(f"{name}[{index}]", tensor, args)
                if position in self.written:
                    check_writable(f"{name}[{index}]", tensor)
            for (_, name), tensor in zip(names, row, strict=True):
                # Like Apex, take a flat buffer beside a shaped tensor where the order is beyond doubt.
                if tensor.shape != first.shape and (
                    tensor.numel() != first.numel() or not all(other.is_contiguous() for other in row)
                ):
                    wanted = f"have shape {list(first.shape)} like {self.tensor_names[0]}[{index}]"
                    raise shape_error(f"{name}[{index}]", tensor, wanted)

    def _check_place(self, name: str, tensor: Tensor, args: tuple[Any, ...]) -> None:
        device = args[0][0].device
        if tensor.device != device:
            raise RuntimeError(
                f"{name} is on {tensor.device}, but must be on {device} like {self.tensor_names[0]}[0]"
            )
        if tensor.layout is not torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise RuntimeError(f"{name} is a {kind} tensor, but must be a dense one")

    def _check_scalars(self, args: tuple[Any, ...]) -> None:
        for position in range(self.list_count, self.tensor_count):
            name, tensor = self.tensor_names[position], args[position]
            if tensor is None:
                continue
            self._check_place(name, tensor, args)
            if tensor.is_complex():
                raise RuntimeError(f"{name} has dtype {tensor.dtype}, but must be real")
            if tensor.is_floating_point():
                check_float(name, tensor.dtype)
            if name == self.per_row:
                check_shape(name, tensor, [len(args[0])])
            elif tensor.numel() != 1:
                raise shape_error(name, tensor, "have one element")

    def _meta_kernel(self, *args: Any) -> Any:
        self._check(*args)
        return self.fake(*args)

    def _autograd_kernel(self, *args: Any) -> Any:
        return self.formula(*args) if needs_formula() else self._below_autograd(*args)


def _contiguous(tensor: Tensor) -> Tensor:
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg().contiguous()


def mark_written(tensors: Sequence[Tensor]) -> None:
    """Tell autograd that these tensors changed behind its back."""
    if _VERSIONS_TAKE_LISTS:
        increment_version(tensors)
    else:
        for tensor in tensors:
            increment_version(tensor)
