"""How an op is registered, and how a call finds its way to a back end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from apex import _backends
from apex._backends import portable

_LIBRARY = torch.library.Library("apex", "DEF")
PLAIN_TYPES = {Tensor, torch.nn.Parameter}


def needs_formula() -> bool:
    """Whether the caller can only see through plain PyTorch: torch.func, forward-mode AD, jit.trace."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or _C._is_tracing()


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would only hand these tensors on, so that its 7 µs can be saved."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES
            or _C._dispatch_isTensorSubclassLike(tensor)  # also true under any dispatch mode
            or tensor.is_neg()
            or tensor._is_zerotensor()
        ):
            return False
    return not (needs_formula() or _C._has_torch_function(tensors) or _C._autograd._profiler_enabled())


def needs_grad(tensors: Sequence[Tensor | None]) -> bool:
    if _C.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _missing(name: str) -> RuntimeError:
    return RuntimeError(f"{name} is None, but must be a tensor")


class Op:
    """One `torch.ops.apex` operator. Every back end has a function of its name and arguments.

    The schema lists its tensors first. `check` raises for a bad shape or dtype; `check_indices` for a
    bad value, and so runs on real CPU tensors alone. `fake` builds outputs of the right shapes and
    strides. Autograd differentiates the portable formula, unless this is a `DifferentiableOp`.
    """

    def __init__(
        self,
        schema: str,
        check: Callable[..., None],
        fake: Callable[..., Any],
        check_indices: Callable[..., None] | None = None,
    ) -> None:
        self.name = schema.partition("(")[0]
        self.check, self.fake, self.check_indices = check, fake, check_indices
        _LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)
        self.overload = getattr(torch.ops.apex, self.name).default
        self.tensor_names = [a.name for a in self.overload._schema.arguments if "Tensor" in str(a.type)]
        self.required_names = {a.name for a in self.overload._schema.arguments if str(a.type) == "Tensor"}
        self.tensor_count = len(self.tensor_names)
        _LIBRARY.impl(self.name, self.kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._meta_kernel, "Meta")
        _LIBRARY.impl(self.name, self._autograd_kernel, "Autograd")
        for vmap_key in ("FuncTorchBatchedDecomposition", "Batched"):
            _LIBRARY.impl(self.name, self.formula, vmap_key)

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.overload(*args)
        tensors = args[: self.tensor_count]
        if is_plain(tensors) and not needs_grad(tensors):
            return self.kernel(*args)
        return self._dispatch(args)

    def kernel(self, *args: Any) -> Any:
        """Check the arguments, then run the back end of their device."""
        backend = self.select_backend(args)
        self.check(*args)
        if self.check_indices is not None and args[0].is_cpu:
            self.check_indices(*args)
        if _C._is_any_autocast_enabled():  # the layers have cast already; an op keeps its dtypes
            with _C._DisableAutocast():
                return getattr(backend, self.name)(*args)
        return getattr(backend, self.name)(*args)

    def formula(self, *args: Any) -> Any:
        """The op in plain PyTorch, which every transform and tracer understands."""
        if not _C._is_tracing():  # where sizes are tensors, and comparing them warns
            self.check(*args)
        with _C._DisableAutocast():
            return getattr(portable, self.name)(*args)

    def _dispatch(self, args: tuple[Any, ...]) -> Any:
        if needs_formula() or (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()):
            return self.formula(*args)
        return self.overload(*args)

    def select_backend(self, args: tuple[Any, ...]) -> Any:
        if args[0] is None:
            raise _missing(self.tensor_names[0])
        device = args[0].device
        backend = _backends.by_device[device]
        for name, tensor in zip(self.tensor_names, args):  # noqa: B905  (strict= costs 0.1 µs)
            if tensor is None:
                if name in self.required_names:  # torch lets None through as an undefined tensor
                    raise _missing(name)
                continue
            if tensor.device != device:
                raise RuntimeError(
                    f"{name} is on {tensor.device}, but must be on {device} like {self.tensor_names[0]}"
                )
            if tensor.layout is not torch.strided or tensor.is_nested:
                kind = "nested" if tensor.is_nested else tensor.layout
                raise RuntimeError(f"{name} is a {kind} tensor, but must be a dense one")
            if tensor.dtype is torch.float64 or not tensor.numel():
                backend = portable  # so no kernel has to know about either
        return backend

    def _meta_kernel(self, *args: Any) -> Any:
        for name, tensor in zip(self.tensor_names, args, strict=False):
            if tensor is None and name in self.required_names:
                raise _missing(name)
            if tensor is not None and not tensor.is_meta:  # one meta tensor is enough to land here
                raise RuntimeError(f"{name} is on {tensor.device}, but other arguments are on meta")
        self.check(*args)
        return self.fake(*args)

    def _autograd_kernel(self, *args: Any) -> Any:
        if needs_formula():
            return self.formula(*args)
        tensors = args[: self.tensor_count]
        if needs_grad(tensors):
            return self._differentiate(*args)
        if is_plain(tensors):  # as in a compiled graph, which would pay for the dispatcher twice
            return self.kernel(*args)
        return self._below_autograd(*args)

    def _differentiate(self, *args: Any) -> Any:
        return self.formula(*args)

    def _below_autograd(self, *args: Any) -> Any:
        with _C._AutoDispatchBelowAutograd():
            return self.overload(*args)
