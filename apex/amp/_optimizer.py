"""What `initialize` does to an optimizer: gives it master weights, and a step that skips overflows."""

import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apex.amp._model import HALF_DTYPES
from apex.amp._options import Options
from apex.amp._scaler import LossScaler
from apex.amp._weights import Weight, unscale_gradients, update_parameters

_MASTERS_KEY = "amp_master_params"


class Stepper:
    """The state that amp keeps for one optimizer, as its attribute `_amp`."""

    def __init__(
        self, optimizer: Optimizer, options: Options, known: dict[Tensor, Weight], verbose: bool
    ) -> None:
        """`known` finds a weight by its parameter or its master; optimizers that share one share both."""
        self.optimizer, self.options, self.known, self.verbose = optimizer, options, known, verbose
        self.delayed_scaler: LossScaler | None = None  # of a backward pass that is yet to be unscaled
        self.overflowed = False
        self.plain_step, self.plain_zero_grad = optimizer.step, optimizer.zero_grad

        # Methods, with the attributes of the originals, because learning-rate schedulers wrap and mark them.
        @functools.wraps(type(optimizer).step)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self.step(*args, **kwargs)

        vars(step).update(getattr(optimizer.step, "__dict__", {}))
        vars(optimizer).update(_amp=self, step=MethodType(step, optimizer), zero_grad=self.zero_grad)
        if options.master_weights:
            optimizer.register_state_dict_post_hook(self.save_masters)
            optimizer.register_load_state_dict_pre_hook(self.load_masters)

    def weights(self) -> list[Weight]:
        """The optimizer's weights in order. One that is new, or newly trainable, gets its master here."""
        weights = []
        for group in self.optimizer.param_groups:
            for index, tensor in enumerate(group["params"]):
                weight = self.known.get(tensor)
                wants_copy = (
                    self.options.master_weights and tensor.dtype in HALF_DTYPES and tensor.requires_grad
                )
                if wants_copy and not (weight and weight.has_copy):
                    # From the rounded value: that is all that other ranks will be sent.
                    master = tensor.detach().float().requires_grad_()
                    weight = self.known[tensor] = self.known[master] = Weight(tensor, master)
                elif weight is None:
                    weight = self.known[tensor] = Weight(tensor, tensor)
                if weight.master is not tensor:
                    group["params"][index] = weight.master
                    if tensor in self.optimizer.state:
                        self.optimizer.state[weight.master] = self.optimizer.state.pop(tensor)
                weights.append(weight)
        return weights

    def step(self, *args: Any, **kwargs: Any) -> Any:
        guarded = self.options.master_weights or self.options.loss_scale == "dynamic"
        if guarded and any(callable(argument) for argument in (*args, *kwargs.values())):
            raise RuntimeError("amp cannot take a closure with master weights or a dynamic loss scale")
        if self.delayed_scaler is not None:
            finish_backward([self], self.delayed_scaler)
        weights = self.weights()
        copied = [weight for weight in weights if weight.has_copy]
        if any(w.parameter.grad is not None for w in copied) and all(w.master.grad is None for w in copied):
            raise RuntimeError("the master weights have no gradients: call backward inside amp.scale_loss")
        for weight in copied:
            weight.follow_parameter()
            weight.stepped = True
        if self.overflowed:
            self.overflowed = False
            vars(self.optimizer)["_opt_called"] = True  # or a scheduler warns that it stepped first
            return None
        result = self.plain_step(*args, **kwargs)
        update_parameters(weights)
        return result

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for weight in self.weights():
            if weight.has_copy:
                weight.clear_gradients()
        self.plain_zero_grad(*args, **kwargs)

    def save_masters(self, _: Optimizer, state: dict[str, Any]) -> None:
        """The model's state has only the high bits, which would not resume exactly."""
        state[_MASTERS_KEY] = {i: w.master.detach() for i, w in enumerate(self.weights()) if w.has_copy}

    @torch.no_grad()
    def load_masters(self, _: Optimizer, state: dict[str, Any]) -> None:
        saved = state.get(_MASTERS_KEY, {})
        for index, weight in enumerate(self.weights()):
            if weight.has_copy and index in saved and saved[index].shape == weight.master.shape:
                weight.master.copy_(saved[index])
                weight.version = None  # where the model differs, it is right


def finish_backward(steppers: list[Stepper], scaler: LossScaler) -> None:
    """Unscale the gradients and, if any is not finite, lower a dynamic scale and skip the next step."""
    flags = unscale_gradients(weight for stepper in steppers for weight in stepper.weights())
    overflowed = scaler.dynamic and any(flag.item() for flag in flags)
    scaler.update(overflowed)
    for stepper in steppers:
        stepper.delayed_scaler = None
        stepper.overflowed |= overflowed
    if overflowed and any(stepper.verbose for stepper in steppers):
        print(f"Gradient overflow: skipping the step, and lowering the loss scale to {scaler.scale:g}")
