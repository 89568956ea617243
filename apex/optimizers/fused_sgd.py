from typing import Any

from torch import Tensor
from torch.optim.optimizer import required

from apex._ops import multi_tensor
from apex.multi_tensor_apply import _functions
from apex.multi_tensor_apply._buckets import Bucket
from apex.optimizers._base import FusedOptimizer, Group, Params, Work, check_not_negative, new_state


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD` with float32 momentum. `wd_after_momentum` keeps the decay out of the momentum.

    The next step divides the gradients by `most_recent_scale`, and resets it to 1.
    """

    _pickled_attributes = (
        "wd_after_momentum",
        "materialize_master_grads",
        "set_grad_none",
        "most_recent_scale",
        "scale_set_by_backward",
    )
    multi_tensor_sgd = staticmethod(_functions.multi_tensor_sgd)

    def __init__(
        self,
        params: Params,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        check_not_negative(lr=0 if lr is required else lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum and no dampening")
        self.wd_after_momentum, self.materialize_master_grads = wd_after_momentum, materialize_master_grads
        self.set_grad_none = set_grad_none
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(params, defaults)

    def zero_grad(self, set_to_none: bool | None = True) -> None:
        # On torch 2, Apex drops the gradients whatever `set_grad_none` says. To zero them for its default
        # of False would keep parameters that get no gradient moving, unlike both Apex and torch.optim.
        super().zero_grad(set_to_none)

    def _update(self, work: Work) -> None:
        for group, buckets in work:
            for bucket, params in buckets.items():
                if group["momentum"]:
                    self._step_with_momentum(group, bucket, params)
                else:
                    self._launch(group, bucket, params, [], False)
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False

    def _step_with_momentum(self, group: Group, bucket: Bucket, params: list[Tensor]) -> None:
        states = self.state
        buffers = [b for param in params if (b := states[param].get("momentum_buffer")) is not None]
        if len(buffers) < len(params):
            fresh = {
                param: new_state(param) for param in params if states[param].get("momentum_buffer") is None
            }
            self._launch(group, bucket, list(fresh), list(fresh.values()), True)
            for param, buffer in fresh.items():
                states[param]["momentum_buffer"] = buffer
            params = [param for param in params if param not in fresh]
        if params:
            self._launch(group, bucket, params, buffers, False)

    def _launch(
        self, group: Group, bucket: Bucket, params: list[Tensor], buffers: list[Tensor], first_run: bool
    ) -> None:
        lists = *self._lists(bucket, params), bucket.shards(buffers)
        numbers = (float(group[name]) for name in ("lr", "momentum", "dampening", "weight_decay"))
        switches = bool(group["nesterov"]), first_run, bool(self.wd_after_momentum)
        multi_tensor.sgd(*lists, [], None, 1 / float(self.most_recent_scale), *numbers, *switches)
