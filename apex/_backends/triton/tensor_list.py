"""Lists of tensors in one launch: a table on the device says where each is, and a program takes one chunk.

The table has a column per row of the lists. Its lines are the number of the row's first chunk, the row's
size, the low bits of its addresses, and then its address in each list.
"""

import array
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, kernel, planner
from .rows import load_floats, multiple

_CHUNK = 16384
CHUNK = tl.constexpr(_CHUNK)
_THREADS = 256
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def find_chunk(table_ptr: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's row, its first element there, its count, and whether it needs narrow loads.

    A kernel runs its body in `for NARROW in tl.static_range(2): if narrow == NARROW`, to have both forms.
    """
    chunk = tl.program_id(0)
    row, last = rows * 0, rows - 1
    while row < last:
        middle = (row + last + 1) // 2
        is_before = tl.load(table_ptr + middle) <= chunk
        row, last = tl.where(is_before, middle, row), tl.where(is_before, last, middle - 1)
    begin = (chunk - tl.load(table_ptr + row)) * CHUNK
    count = tl.minimum(tl.load(table_ptr + rows + row) - begin, CHUNK).to(tl.int32)
    narrow = (tl.load(table_ptr + 2 * rows + row) != 0) | (count % 8 != 0)
    return row, begin, count, narrow.to(tl.int32)


@triton.jit
def chunk_start(
    column_ptr: tl.tensor,
    rows: tl.tensor,
    begin: tl.tensor,
    LIST: tl.constexpr,
    DTYPE: tl.constexpr,
    NARROW: tl.constexpr,
) -> tl.tensor:
    # Triton 3.0's pointer_type takes a tensor's dtype, but no constant.
    start = tl.load(column_ptr + (3 + LIST) * rows).to(tl.pointer_type(tl.zeros([1], DTYPE).dtype)) + begin
    if not NARROW:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def block_at(
    start: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, NARROW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a block in its chunk, and which of them exist."""
    at = start + tl.arange(0, BLOCK)
    return at, at < multiple(count, 1 if NARROW else 8)


@triton.jit
def number(tensor_ptr: tl.tensor, default: tl.tensor) -> tl.tensor:
    if tensor_ptr is not None:
        default = tl.load(tensor_ptr).to(tl.float32)
    return default


@kernel
def _finish_norms(
    table_ptr: tl.tensor, sums_ptr: tl.tensor, norms_ptr: tl.tensor, rows: tl.tensor, chunks: tl.tensor
) -> None:
    line, row = tl.program_id(0) // rows, tl.program_id(0) % rows
    end = tl.load(table_ptr + row + 1, mask=row + 1 < rows, other=chunks).to(tl.int32)
    total = tl.zeros([1024], tl.float32)
    for start in range(tl.load(table_ptr + row).to(tl.int32), end, 1024):
        at = start + tl.arange(0, 1024)
        total += load_floats(sums_ptr + line * chunks + at, at < end)
    tl.store(norms_ptr + tl.program_id(0), tl.sqrt(tl.sum(total)))


@planner
def _plan(kernel: Any, device: torch.device, programs: int, **arguments: Any) -> Launch:
    return Launch(kernel, device, programs=programs, threads=_THREADS, **arguments)


def _as_arguments(words: list[int], device: torch.device) -> Tensor:
    """The words on the device, brought there as the arguments of kernels."""
    table = torch.zeros(len(words), dtype=torch.int64, device=device)
    torch._foreach_add_(table.unbind(), words)
    return table


def _upload(words: list[int], device: torch.device) -> Tensor:
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():  # a replayed copy would read freed host memory
        return _as_arguments(words, device)
    table = torch.frombuffer(array.array("q", words), dtype=torch.int64)
    return (table.pin_memory() if on_gpu else table).to(device, non_blocking=True)


class Table:
    """Lists by the name of the kernel's constant for their dtype, which is None for an empty list."""

    def __init__(self, **lists: Sequence[Tensor]) -> None:
        first = next(iter(lists.values()))
        self.device, self.rows = first[0].device, len(first)
        self._dtypes = {name: _DTYPES[ts[0].dtype] if ts else None for name, ts in lists.items()}
        sizes = list(map(Tensor.numel, first))
        *starts, self.chunks = itertools.accumulate((-(-size // _CHUNK) or 1 for size in sizes), initial=0)
        addresses = [list(map(Tensor.data_ptr, ts)) if ts else [0] * self.rows for ts in lists.values()]
        merged = functools.reduce(lambda a, b: list(map(operator.or_, a, b)), addresses)
        low_bits = [address % 16 for address in merged]
        self._words = _upload(list(itertools.chain(starts, sizes, low_bits, *addresses)), self.device)

    def launch(
        self, kernel: Any, *tensors: Tensor | None, floats: Sequence[float] = (), **constants: Any
    ) -> None:
        """Run a program per chunk. The kernel takes the table, `tensors`, `floats`, `rows` and constants."""
        launch = _plan(kernel, self.device, self.chunks, rows=self.rows, **self._dtypes, **constants)
        launch(self._words, *tensors, floats=tuple(map(float, floats)))

    def per_chunk(self, *lines: int) -> Tensor:
        return torch.empty((*lines, self.chunks), dtype=torch.float32, device=self.device)

    def norms(self, sums_of_squares: Tensor) -> Tensor:
        """Each row's norm, from a `per_chunk` tensor."""
        norms = sums_of_squares.new_empty((*sums_of_squares.shape[:-1], self.rows))
        launch = _plan(_finish_norms, self.device, norms.numel(), rows=self.rows, chunks=self.chunks)
        launch(self._words, sums_of_squares, norms)
        return norms
