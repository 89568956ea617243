import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier
from apex.multi_tensor_apply._functions import multi_tensor_l2norm
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from benchmarks.case import Call, Case, Settings


def transformer_shapes(width: int, layers: int = 8, vocabulary: int = 32000) -> list[tuple[int, ...]]:
    matrices = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
    block = [*matrices, *(matrix[:1] for matrix in matrices), *[(width,)] * 4]
    return [(vocabulary, width), *block * layers]


def memory_floor(device: torch.device, read: int, rewritten: int) -> Call:
    """Reads so many bytes, and reads and writes so many others."""
    source, target = (torch.ones(size // 4, device=device) for size in (read, rewritten))
    return lambda: (source.sum(), target.neg_())


def clipping(clip: Callable[..., Tensor], params: list[nn.Parameter], norm: list[float]) -> Call:
    """Clips to a little below the last norm, so that every call must scale."""

    def call() -> None:
        norm[0] *= 0.99
        if norm[0] < 1e-2:
            torch._foreach_mul_([param.grad for param in params], 100)  # type: ignore[misc]
            norm[0] *= 100
        clip(params, norm[0])

    return call


def adamw_on_masters(params: list[nn.Parameter], grads: list[Tensor]) -> Call:
    """Master weights as mixed-precision trainers keep them: copies on both sides of a fused step."""
    masters, wide_grads = ([tensor.detach().float() for tensor in tensors] for tensors in (params, grads))
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = torch.optim.AdamW(masters, lr=1e-6, fused=True)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(wide_grads, grads)
        optimizer.step()
        torch._foreach_copy_(list[Tensor](params), masters)

    return step


def list_cases(settings: Settings, label: str, params: list[nn.Parameter]) -> Iterator[Case]:
    grads: list[Any] = [param.grad for param in params]
    size, state = sum(grad.nbytes for grad in grads), 4 * sum(grad.numel() for grad in grads)
    flag = torch.zeros(1, dtype=torch.int32, device=settings.device)

    def case(family: str, ours: Call, peers: dict[str, Call], read: int, rewritten: int) -> Case:
        return Case(family, label, ours, peers, memory_floor(settings.device, read, rewritten), nbytes=size)

    def adamw(**options: Any) -> Call:
        return torch.optim.AdamW(params, lr=1e-6, **options).step

    def sgd(**options: Any) -> Call:
        return torch.optim.SGD(params, 1e-6, 0.9, **options).step

    # For 16-bit parameters, torch keeps 16-bit state and so moves fewer bytes.
    adam = FusedAdam(params, lr=1e-6, weight_decay=0.01).step
    yield case("FusedAdam, against foreach", adam, {"foreach": adamw(foreach=True)}, size, size + 2 * state)
    yield case("FusedAdam, against fused", adam, {"fused": adamw(fused=True)}, size, size + 2 * state)
    adam = FusedAdam(params, lr=1e-6, weight_decay=0.01, capturable=True).step
    yield case("FusedAdam, capturable", adam, {"fused": adamw(fused=True)}, size, size + 2 * state)
    if size < state:
        adam = FusedAdam(params, lr=1e-6, weight_decay=0.01, master_weights=True).step
        peers = {"fused": adamw_on_masters(params, grads)}
        yield case("FusedAdam, master weights", adam, peers, size, size + 3 * state)
    peers = {"foreach": sgd(foreach=True)}
    # On the CPU, torch 2.13's fused SGD leaves all but the tail of a 16-bit parameter unchanged.
    if size == state or settings.device.type != "cpu":
        peers["fused"] = sgd(fused=True)
    yield case("FusedSGD", FusedSGD(params, 1e-6, 0.9).step, peers, size, size + state)
    # torch has no LAMB. AdamW does less: it takes no norms.
    peers = {"AdamW foreach": adamw(foreach=True)}
    yield case("FusedLAMB", FusedLAMB(params, 1e-6).step, peers, 3 * size + 2 * state, size + 2 * state)

    def norm() -> Any:
        return multi_tensor_applier(multi_tensor_l2norm, flag, [grads], False)[0]

    peers = {"foreach": lambda: torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads)))}
    yield case("l2norm", norm, peers, size, 0)
    last_norm = [norm().item()]
    peers = {"torch": clipping(torch.nn.utils.clip_grad_norm_, params, last_norm)}
    yield case("clip_grad_norm_", clipping(clip_grad_norm_, params, last_norm), peers, size, size)


def cases(settings: Settings) -> Iterator[Case]:
    lists: dict[str, list[tuple[int, ...]]] = {
        "transformer": transformer_shapes(settings.vary(512, 64)),
        "1000 small": [(settings.vary(64 + index % 7 * 160),) for index in range(1000)],
    }
    # float16 moves the same bytes through the same code as bfloat16.
    dtypes = [dtype for dtype in settings.dtypes if dtype is not torch.float16] or settings.dtypes
    for (name, shapes), dtype in itertools.product(lists.items(), dtypes):
        params = [nn.Parameter(torch.randn(shape, dtype=dtype, device=settings.device)) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        yield from list_cases(settings, f"{name} {str(dtype).removeprefix('torch.')}", params)
