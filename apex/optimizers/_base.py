"""What all three optimizers share: the frame of a step, float32 state, and checkpoints that keep it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from apex._backends.portable import math_dtype
from apex._ops.checks import check_float
from apex._ops.list_op import mark_written
from apex.multi_tensor_apply._buckets import Bucket, sort_into_buckets

Params = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Group = dict[str, Any]
Closure = Callable[[], Any] | None
Work = list[tuple[Group, dict[Bucket, list[Tensor]]]]  # each group, with its parameters that have a gradient


def check_not_negative(**values: Any) -> None:
    for name, value in values.items():
        if not value >= 0:
            raise ValueError(f"{name} is {value}, but must be at least 0")


def new_state(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=math_dtype(param))


def _loaded_state(param: Tensor, name: str, value: Any) -> Any:
    if not isinstance(value, Tensor) or name == "step":
        return value
    if value.shape == param.shape and value.stride() != param.stride() and type(value) is Tensor:
        return new_state(param).copy_(value)  # in the parameter's memory order, so no step needs a copy
    return value.to(param.device, math_dtype(param))


class FusedOptimizer(torch.optim.Optimizer):
    _pickled_attributes: tuple[str, ...] = ()
    set_grad_none: bool

    @functools.cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        """A flag for subclasses, such as fairseq's, that call `amp_C` themselves."""
        param = next(param for group in self.param_groups for param in group["params"])
        return torch.zeros(1, dtype=torch.int32, device=param.device)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Closure = None) -> Any:
        """Update the parameters that have a gradient. Returns what `closure`, called first, returns."""
        return self._step(closure)

    def _step(self, closure: Closure) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._run_eagerly()
        return loss

    @torch._disable_dynamo  # a step is fused already, and tracing would specialise on its count
    @torch.no_grad()
    def _run_eagerly(self) -> None:
        work = [(group, self._params_to_step(group)) for group in self.param_groups]
        self._update(work)
        for _, buckets in work:
            for bucket, params in buckets.items():
                if bucket.mesh is not None:  # the ops saw only the shards
                    mark_written(params)

    def _params_to_step(self, group: Group) -> dict[Bucket, list[Tensor]]:
        params, strided = [], torch.strided
        for param in group["params"]:
            if (grad := param.grad) is not None:
                if grad.layout is not strided:
                    raise RuntimeError(
                        f"{type(self).__name__} does not support sparse gradients; use torch.optim.SparseAdam"
                        " or torch.optim.SGD for those parameters"
                    )
                params.append(param)
        buckets = sort_into_buckets(params)
        for bucket in buckets:
            check_float("a parameter", bucket.dtype)
        return buckets

    def _update(self, work: Work) -> None:
        raise NotImplementedError

    def _lists(self, bucket: Bucket, params: list[Any], *state_names: str) -> list[list[Tensor]]:
        """This rank's gradients, parameters and named states."""
        states = [self.state[param] for param in params] if state_names else []
        lists = [param.grad for param in params], params, *([s[name] for s in states] for name in state_names)
        return [bucket.shards(tensors) for tensors in lists]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **{name: getattr(self, name) for name in self._pickled_attributes}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, except that the state of 16-bit parameters is not rounded to 16 bits."""
        saved: dict[str, Any] = {}

        def withhold_state(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            for group in state_dict["param_groups"]:
                for option in ("amsgrad", "maximize"):  # which a checkpoint of torch.optim may have
                    if group.get(option):
                        raise ValueError(
                            f"the checkpoint has {option}=True, which {type(self).__name__} lacks"
                        )
            saved.update(state_dict)
            return {**state_dict, "state": {}}

        def restore_state(_: Any) -> None:
            params: dict[Any, Tensor] = {}
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
                params.update(zip(saved_group["params"], group["params"], strict=True))
            for key, state in saved["state"].items():
                if (param := params.get(key)) is None:
                    self.state[key] = state
                else:
                    self.state[param] = {name: _loaded_state(param, name, v) for name, v in state.items()}
            for group in self.param_groups:
                for name in self.defaults.keys() - group.keys() - {"differentiable"}:
                    group[name] = self.defaults[name]
                self._adopt(group)

        # The innermost hooks, so that the user's own see the whole state on both sides.
        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(restore_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _adopt(self, group: Group) -> None:
        """Bring a group that was just loaded into this optimizer's own form."""
