from typing import Any

import torch
from torch import Tensor

from apex._ops import multi_tensor
from apex._ops.multi_tensor import tensor_and_number
from apex.multi_tensor_apply import _functions
from apex.optimizers._base import Closure, Group, Params, Work
from apex.optimizers._moments import MOMENTS, MomentOptimizer


class FusedAdam(MomentOptimizer):
    """`torch.optim.AdamW`, or `torch.optim.Adam` if `adam_w_mode` is off, with float32 moments.

    `capturable` keeps the learning rate and the step count on the device, so that a step can be captured in
    a graph and `GradScaler` need not sync. `master_weights` steps a float32 copy of each 16-bit parameter.
    """

    _pickled_attributes = ("adam_w_mode", "set_grad_none", "capturable", "master_weights")
    multi_tensor_adam = staticmethod(_functions.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(_functions.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(_functions.multi_tensor_adam_capturable_master)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        self.capturable, self.master_weights = capturable, master_weights
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, amsgrad, adam_w_mode, set_grad_none)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Makes `GradScaler` leave unscaling to us, in `grad_scale` and `found_inf`. It refuses float16."""
        return self.capturable or self.master_weights

    @property
    def param_groups_master(self) -> list[Group]:
        """Each group's master weights, or Nones. A float32 parameter is its own master."""
        return [
            {"params": [self._master(param) if self.master_weights else None for param in group["params"]]}
            for group in self.param_groups
        ]

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._place_lr(self.param_groups[-1])

    def step(
        self,
        closure: Closure = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
    ) -> Any:
        """Update the parameters that have a gradient. Returns what `closure`, called first, returns."""
        if any(retired is not None for retired in (grads, output_params, scale, grad_norms)):
            raise RuntimeError("FusedAdam.step takes only a closure; its other arguments must be None")
        return self._step(closure)

    def _update(self, work: Work) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if not self.capturable or not isinstance(found_inf, Tensor):
            if found_inf:
                return
            found_inf = None
        inv_scale = None if grad_scale is None else grad_scale.float().reciprocal()

        for group, buckets in work:
            increment: Any = 1
            if found_inf is not None and group["params"]:
                increment = (found_inf == 0).reshape(1).to(group["params"][0].device)
            for bucket, step, params in self._advance(group, buckets, increment):
                grads, stepped, *moments = self._lists(bucket, params, *MOMENTS)
                copies = []
                if self.master_weights and bucket.dtype.itemsize == 2:
                    stepped, copies = bucket.shards([self._master(param) for param in params]), stepped
                lists = grads, stepped, *moments, copies, [] if inv_scale is None else grads
                scaling = [None if t is None else t.to(bucket.device) for t in (inv_scale, found_inf)]
                device_lr, lr = tensor_and_number(group["lr"], bucket.device)
                device_step, step = tensor_and_number(step, bucket.device)
                schedule = device_lr, device_step, float(lr), int(step)
                multi_tensor.adam(*lists, *scaling, *schedule, *self._options(group))

    def _master(self, param: Tensor) -> Tensor:
        if param.dtype.itemsize != 2:
            return param
        state = self.state[param]
        if (
            "master_param" not in state
        ):  # made late, so that it sees weights loaded after the optimizer was built
            state["master_param"] = param.detach().float()
        return state["master_param"]

    def _counter(self, group: Group, count: Any) -> Any:
        if not self.capturable or not group["params"]:
            return int(count)
        return torch.zeros(1, dtype=torch.int32, device=group["params"][0].device).add_(
            count if isinstance(count, Tensor) and not count.is_cpu else int(count)
        )

    def _place_lr(self, group: Group) -> None:
        if self.capturable and group["params"]:
            device = group["params"][0].device
            group["lr"] = torch.as_tensor(group["lr"]).to(device, torch.float32, copy=True)

    def _adopt(self, group: Group) -> None:
        super()._adopt(group)
        self._place_lr(group)
        if not self.master_weights:  # they would go stale, and undo these steps at a later load
            for param in group["params"]:
                self.state.get(param, {}).pop("master_param", None)
