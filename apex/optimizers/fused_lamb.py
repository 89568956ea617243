from apex.multi_tensor_apply import _functions
from apex.multi_tensor_apply._buckets import sort_into_buckets, total_norm
from apex.multi_tensor_apply._lamb import clipping_factor, lamb_step
from apex.optimizers._base import Params, Work
from apex.optimizers._moments import MOMENTS, MomentOptimizer


class FusedLAMB(MomentOptimizer):
    """LAMB (arXiv:1904.00962): Adam's update, rescaled for each tensor to that tensor's own norm.

    The gradients of all groups together count as clipped to `max_grad_norm`, unless that is 0 or None.
    Groups without weight decay take Adam's update as it is, unless `use_nvlamb` is set.
    Without `grad_averaging`, the first moment adds the whole gradient, not `1 - beta1` of it.
    """

    _pickled_attributes = ("adam_w_mode", "set_grad_none", "use_nvlamb")
    multi_tensor_l2norm = staticmethod(_functions.multi_tensor_l2norm)
    multi_tensor_lamb = staticmethod(_functions.multi_tensor_lamb)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        self.use_nvlamb = use_nvlamb
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, amsgrad, adam_w_mode, set_grad_none)

    def _update(self, work: Work) -> None:
        grad_norm = None
        for group, buckets in work:
            clipping = None
            if buckets and (group["max_grad_norm"] or 0) > 0:
                if grad_norm is None:
                    grads = [grad for g, _ in work for p in g["params"] if (grad := p.grad) is not None]
                    grad_norm = total_norm(sort_into_buckets(grads))
                clipping = clipping_factor(grad_norm, group["max_grad_norm"])
            for bucket, step, params in self._advance(group, buckets):
                lamb_step(
                    self._lists(bucket, params, *MOMENTS),
                    None if clipping is None else clipping.to(bucket.device),
                    float(group["lr"]),
                    (int(step), *self._options(group)),
                    bool(group["grad_averaging"]),
                    bool(self.use_nvlamb or group["weight_decay"]),
                    bucket.whole_norms,
                )
