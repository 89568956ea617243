"""What Adam and LAMB share: two moments per parameter, and the count of steps that corrects their bias.

As in Apex, the count is the group's `step`. A parameter that has missed a step, for want of a gradient,
carries its own `step` in its state from then on, and so follows `torch.optim`.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from apex.multi_tensor_apply._buckets import Bucket
from apex.optimizers._base import FusedOptimizer, Group, Params, check_not_negative, new_state

MOMENTS = "exp_avg", "exp_avg_sq"


class MomentOptimizer(FusedOptimizer):
    def __init__(
        self, params: Params, defaults: dict[str, Any], amsgrad: bool, adam_w_mode: bool, set_grad_none: bool
    ) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not support the AMSGrad variant.")
        check_not_negative(**{name: defaults[name] for name in ("lr", "eps", "weight_decay")})
        if len(defaults["betas"]) != 2 or not all(0 <= beta < 1 for beta in defaults["betas"]):
            raise ValueError(f"betas is {defaults['betas']}, but must be two numbers in [0, 1)")
        self.adam_w_mode = 1 if adam_w_mode else 0
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)

    def _counter(self, group: Group, count: Any) -> Any:
        """A new step counter that starts at `count`."""
        return int(count)

    def _options(self, group: Group) -> tuple[Any, ...]:
        """The ops' arguments that follow the step."""
        beta1, beta2 = group["betas"]
        numbers = float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"])
        return *numbers, bool(self.adam_w_mode), bool(group["bias_correction"])

    def _advance(
        self, group: Group, buckets: dict[Bucket, list[Tensor]], increment: Any = 1
    ) -> Iterator[tuple[Bucket, Any, list[Tensor]]]:
        """Count a step, create missing moments, and yield each bucket's parameters by their count."""
        if not group["params"]:
            return
        has_begun = "step" in group and (isinstance(group["step"], Tensor) or group["step"] > 0)
        if "step" not in group:
            group["step"] = self._counter(group, 0)
        if sum(map(len, buckets.values())) < len(group["params"]):
            for param in group["params"]:
                state = self.state.get(param, {})
                if param.grad is None and "exp_avg" in state and "step" not in state:
                    state["step"] = self._counter(group, group["step"])
        group["step"] += increment

        for bucket, params in buckets.items():
            in_step, behind = [], defaultdict(list)
            for param in params:
                state = self.state[param]
                if "exp_avg" not in state:
                    state.update({name: new_state(param) for name in MOMENTS})
                    if has_begun:
                        state["step"] = self._counter(group, 0)
                if "step" in state:
                    state["step"] += increment
                    behind[state["step"]].append(param)
                else:
                    in_step.append(param)
            if in_step:
                yield bucket, group["step"], in_step if behind else params
            for step, members in behind.items():
                yield bucket, step, members

    def _adopt(self, group: Group) -> None:
        counted = [self.state[param] for param in group["params"] if "step" in self.state.get(param, {})]
        if counted and "step" not in group:  # a checkpoint of torch.optim
            group["step"] = max(int(state["step"]) for state in counted)
        for state in counted:
            if (count := int(state.pop("step"))) != int(group["step"]):
                state["step"] = self._counter(group, count)
        if "step" in group:
            group["step"] = self._counter(group, group["step"])
