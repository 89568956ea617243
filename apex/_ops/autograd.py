"""Ops with a hand-written derivative, and the base of Apex's `torch.autograd.Function` classes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta
from torch.compiler import is_dynamo_compiling

from apex._ops.op import Op, is_plain, needs_grad

Gradients = tuple[Tensor | None, ...]


def plain_apply(function: type) -> Callable[..., Any]:
    """A Function's `apply` without its handling of torch.func, for calls that are known to need none."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


class DifferentiableOp(Op):
    """An op whose derivative is written once, for eager calls, `torch.ops`, compile and export alike.

    `save(ctx, outputs, *args)` keeps what `backward(ctx, grad)` needs to return a gradient for each
    tensor argument. Calling the op returns its first output: any other is there only for `save`.
    """

    def __init__(
        self,
        schema: str,
        check: Callable[..., None],
        fake: Callable[..., Any],
        save: Callable[..., None],
        backward: Callable[[Any, Tensor], Gradients],
        check_indices: Callable[..., None] | None = None,
    ) -> None:
        super().__init__(schema, check, fake, check_indices)
        self.save, self.backward = save, backward
        self.has_side_outputs = has_side_outputs = len(self.overload._schema.returns) > 1
        kernel = self.kernel

        def forward_directly(ctx: Any, *args: Any) -> Tensor:
            outputs = kernel(*args)
            save(ctx, outputs, *args)
            return outputs[0] if has_side_outputs else outputs

        def forward_dispatched(ctx: Any, *args: Any) -> Any:
            outputs = self._below_autograd(*args)
            save(ctx, outputs, *args)
            if has_side_outputs:
                ctx.mark_non_differentiable(*(side for side in outputs[1:] if side is not None))
                ctx.set_materialize_grads(False)  # or each would get a gradient of zeros
            return outputs

        def backward_padded(ctx: Any, grad: Tensor | None, *side_grads: None) -> Gradients:
            return one_per_input(ctx, () if grad is None else backward(ctx, grad))

        def node(forward: Callable[..., Any]) -> Callable[..., Any]:
            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_padded)}
            function = type(f"Apex{self.name.title().replace('_', '')}", (torch.autograd.Function,), methods)
            return plain_apply(function)

        self._apply_directly, self._apply_dispatched = node(forward_directly), node(forward_dispatched)

    def __call__(self, *args: Any) -> Tensor:
        tensors = args[: self.tensor_count]
        if is_dynamo_compiling():
            outputs = self.overload(*args)
        elif not is_plain(tensors):
            outputs = self._dispatch(args)
        elif needs_grad(tensors):
            return self._apply_directly(*args)
        else:
            outputs = self.kernel(*args)
        return outputs[0] if self.has_side_outputs else outputs

    def forward(self, ctx: Any, *args: Any) -> Tensor:
        """The forward of an `ApexFunction`: records the call in `ctx`, or by itself if that is None."""
        if ctx is None:
            return self(*args)
        outputs = Op.__call__(self, *args)
        self.save(ctx, outputs, *args)
        return outputs[0] if self.has_side_outputs else outputs

    def _differentiate(self, *args: Any) -> Any:
        return self._apply_dispatched(*args)


class _OwnFunctionMeta(FunctionMeta):
    """Makes torch.compile call `apply`, which it bypasses for a class whose type is exactly FunctionMeta.

    Bypassed, a Function has no gradient after a strict export, and no rule for torch.func.
    """

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        if not cls.__module__.startswith("apex."):
            # A user's subclass is an ordinary Function again.
            cls.__class__ = FunctionMeta  # type: ignore[assignment]


class ApexFunction(torch.autograd.Function, metaclass=_OwnFunctionMeta):
    """A Function class of Apex's interface.

    `apply` takes the same route as the layers, by calling `forward` with no context. Only a user's
    subclass, which may have its own backward, gets a real one.
    """

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if type(cls) is _OwnFunctionMeta:
            return cls.forward(None, *args)
        return super().apply(*args)


def one_per_input(ctx: Any, gradients: Gradients) -> Gradients:
    """Pad or cut the leading gradients to as many as `apply` was given arguments."""
    count = len(ctx.needs_input_grad)
    return (gradients + (None,) * count)[:count]
