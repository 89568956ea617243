"""What a family's file yields: calls that do the same work, to be timed side by side."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]

VARIANTS = {
    "plain": "contiguous inputs, and parameters of the input's dtype",
    "mixed": "float32 parameters beside 16-bit inputs",
    "strided": "inputs whose outer dimensions are transposed",
    "memory-efficient": "norms that keep their output for backward",
    "autocast": "float32 parameters, inside bfloat16 autocast",
    "compiled": "our layers inside torch.compile, against the compiled peer",
}


@dataclass
class Case:
    family: str
    label: str
    ours: Call
    peers: dict[str, Call]
    floor: Call | None = None  # only moves the bytes that must move
    backward: bool = False
    nbytes: int = 0  # of the main input


@dataclass
class Settings:
    device: torch.device
    seed: int = 0
    variant: str = "plain"
    dtypes: Sequence[torch.dtype] = (torch.bfloat16, torch.float32, torch.float16)
    compile: bool = True
    draws: random.Random = field(init=False)

    def __post_init__(self) -> None:
        self.draws = random.Random(self.seed)

    def vary(self, size: int, step: int = 1) -> int:
        """`size` for seed 0; otherwise a multiple of `step` within a factor of 1.5 of it."""
        return (
            size if self.seed == 0 else step * max(1, round(size * 1.5 ** self.draws.uniform(-1, 1) / step))
        )

    def with_dtypes(
        self, shapes: Sequence[tuple[int, ...]], gpu_shapes: Sequence[tuple[int, ...]] = ()
    ) -> Iterator[tuple[tuple[int, ...], torch.dtype]]:
        """Deals the dtypes out over the shapes, differently for each seed. A GPU may have its own."""
        if gpu_shapes and self.device.type == "cuda":
            shapes = gpu_shapes
        for index, shape in enumerate(shapes):
            yield shape, self.dtypes[(index + self.seed) % len(self.dtypes)]

    def input(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        values = torch.randn(*shape, dtype=dtype, device=self.device)
        return values.transpose(0, 1).contiguous().transpose(0, 1) if self.variant == "strided" else values

    def parameter_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.variant in ("mixed", "autocast") else dtype

    def compiled(self, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
        """The peer that torch.compile makes of a function, unless it is turned off."""
        return {"compile": torch.compile(function, dynamic=False)} if self.compile else {}


def describe(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"


def read_once(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The floor of a call whose time goes into reading these."""
    return [tensor.view(torch.int64).sum() for tensor in tensors]


def layer_cases(
    settings: Settings,
    family: str,
    label: str,
    ours: Callable[[Tensor], Tensor],
    plain: Callable[[Tensor], Tensor],
    x: Tensor,
    parameters: Sequence[Tensor] = (),
    backward_reads: int | None = 2,
    other_peers: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> Iterator[Case]:
    """A layer's forward, then its forward plus backward. `plain` is the same layer in plain PyTorch.

    Backward must read `backward_reads` tensors of the input's size; None if memory is not the limit.
    """
    torch.compiler.reset()
    layers = {"ours": ours, "eager": plain, **settings.compiled(plain), **(other_peers or {})}
    if settings.variant == "compiled":
        layers = {"ours": torch.compile(ours, dynamic=False, fullgraph=True), **settings.compiled(plain)}
    if settings.variant == "autocast":
        layers = {
            name: torch.autocast(x.device.type, torch.bfloat16)(layer) for name, layer in layers.items()
        }

    leaves = x.requires_grad_(), *parameters
    data, grad = x.detach(), torch.randn_like(layers["ours"](x), requires_grad=False)

    def forward(layer: Callable[[Tensor], Tensor]) -> Call:
        return lambda: layer(x)

    def both(layer: Callable[[Tensor], Tensor]) -> Call:
        return lambda: torch.autograd.grad(layer(x), leaves, grad)

    floors: tuple[Call | None, Call | None] = None, None
    if backward_reads is not None and grad.nbytes == x.nbytes:
        first, second = (t.as_strided((t.numel(),), (1,)).view(torch.int16) for t in (data, grad))
        floors = (
            first.clone,
            lambda: (first.clone(), second.clone() if backward_reads == 1 else first | second),
        )
    for backward, (wrap, floor) in enumerate(zip((forward, both), floors, strict=True)):
        calls = {name: wrap(layer) for name, layer in layers.items()}
        yield Case(family, label, calls.pop("ours"), calls, floor, bool(backward), x.nbytes)
