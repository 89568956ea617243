"""MLA preprocess: the one op that writes to its arguments, and that has no derivative."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from apex._backends import mla
from apex._ops.mla_checks import check_call, check_slots
from apex._ops.op import Op


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("apex.mla.mla_preprocess is for inference and has no derivative")


# torch.compile traces a backward whether or not it will run. As an op, the refusal waits until it does.
_LIBRARY = torch.library.Library("apex", "FRAGMENT")
_LIBRARY.define("mla_preprocess_backward(Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.impl("mla_preprocess_backward", _refuse, "CompositeExplicitAutograd")
_LIBRARY.impl(
    "mla_preprocess_backward", lambda grad, shape, dtype: grad.new_empty(shape, dtype=dtype), "Meta"
)


class _InferenceOnly(torch.autograd.Function):
    """Ties a result to the tensors it came from, so that a derivative fails rather than misses them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.sources = [(source.shape, source.dtype) for source in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.ops.apex.mla_preprocess_backward(grad, *source) for source in ctx.sources)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse()


class _MlaOp(Op):
    def kernel(self, *args: Any) -> Any:
        queries = super().kernel(*args)
        call = mla.Arguments(*args)
        for cache in call.kv_cache, call.kv_cache_rope:  # kernels write through raw pointers
            if cache is not None and not cache.is_inference():
                torch.autograd.graph.increment_version(cache)
        return queries

    def formula(self, *args: Any) -> Any:
        if torch._C._is_tracing():
            return super().formula(*args)
        detached = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
        return self._tie(super().formula(*detached), args)

    def _differentiate(self, *args: Any) -> Any:
        with torch.no_grad():
            queries = self._below_autograd(*args)
        return self._tie(queries, args)

    @staticmethod
    def _tie(queries: tuple[Tensor, Tensor | None], args: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
        call = mla.Arguments(*args)._replace(kv_cache=None, kv_cache_rope=None)  # type: ignore[arg-type]
        sources = [arg for arg in call if isinstance(arg, Tensor) and arg.is_floating_point()]
        return tuple(
            _InferenceOnly.apply(q, *sources) if q is not None and q.is_floating_point() else q
            for q in queries
        )


def _check_indices(*args: Any) -> None:
    call = mla.Arguments(*args)
    check_slots("slotmapping", call.slotmapping.tolist(), call.kv_cache, call.cache_mode)


mla_preprocess = _MlaOp(
    "mla_preprocess(Tensor input, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor? descale0,"
    " Tensor gamma1, Tensor beta1, Tensor wuq, Tensor? descale1, Tensor gamma2, Tensor cos, Tensor sin,"
    " Tensor wuk, Tensor(a!) kv_cache, Tensor(b!)? kv_cache_rope, Tensor slotmapping,"
    " Tensor? quant_scale0, Tensor? quant_offset0, Tensor? bias0,"
    " Tensor? quant_scale1, Tensor? quant_offset1, Tensor? bias1, Tensor? ctkv_scale, Tensor? q_nope_scale,"
    " int cache_mode, int quant_mode, float epsilon) -> (Tensor q_out0, Tensor q_out1)",
    check_call,
    lambda *args: mla.empty_queries(mla.Arguments(*args)),
    _check_indices,
)
