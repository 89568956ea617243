"""`initialize`, `scale_loss`, and the loss scales that they share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apex.amp._model import Forward, check_model, prepare_model
from apex.amp._optimizer import Stepper, finish_backward
from apex.amp._options import resolve
from apex.amp._scaler import LossScaler
from apex.amp._weights import Weight, scale_gradients

# One per loss, from the latest `initialize`: None before the first, and empty when amp is disabled.
_scalers: list[LossScaler] | None = None


def _as_list(name: str, values: Any, kind: type) -> list[Any]:
    values = list(values) if isinstance(values, list | tuple) else [values]
    for value in values:
        if not isinstance(value, kind):
            raise TypeError(
                f"{name} holds a {type(value).__name__}, but must be one {kind.__name__} or a list"
            )
    return values


def initialize(
    models: nn.Module | Sequence[nn.Module],
    optimizers: Optimizer | Sequence[Optimizer] | None = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Set the models and optimizers up for mixed precision, in place, and return them.

    O0 is float32. O1 runs each model's forward under float16 autocast. O2 casts the models to float16 and
    gives the optimizers float32 master weights. O3 is float16 throughout. An option that is not None
    overrides the level's.
    """
    global _scalers
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _scalers = []
        return result
    options = resolve(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    model_list = _as_list("models", models, nn.Module)
    optimizer_list = [] if optimizers is None else _as_list("optimizers", optimizers, Optimizer)
    if num_losses < 1:
        raise RuntimeError(f"num_losses is {num_losses}, but must be at least 1")
    if any(hasattr(optimizer, "_amp") for optimizer in optimizer_list):
        raise RuntimeError("an optimizer may go through amp.initialize only once")
    for model in model_list:
        check_model(model)

    for model in model_list:
        prepare_model(model, options, cast_model_outputs)
    known: dict[Tensor, Weight] = {}
    for optimizer in optimizer_list:
        Stepper(optimizer, options, known, verbosity > 0).weights()
        if optimizer.state and not options.master_weights:
            optimizer.load_state_dict(optimizer.state_dict())  # casts the state to its parameter's new dtype
    _scalers = [LossScaler(options.loss_scale, min_loss_scale, max_loss_scale) for _ in range(num_losses)]
    return result


def _current_scalers() -> list[LossScaler]:
    if _scalers is None:
        raise RuntimeError("amp.initialize has not been called")
    return _scalers


@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Optimizer | Sequence[Optimizer],
    loss_id: int = 0,
    model: nn.Module | None = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the loss to call `backward` on. On exit, `master_params` hold the true gradients.

    `delay_unscale` leaves that to a later `scale_loss`, or to `step`. `model` is unused, as in Apex.
    """
    scalers = _current_scalers()
    if not scalers:
        yield loss
        return
    if delay_overflow_check:
        raise RuntimeError("delay_overflow_check is not supported: no later check would catch an overflow")
    if not 0 <= loss_id < len(scalers):
        raise RuntimeError(f"loss_id is {loss_id}, but amp.initialize was given num_losses={len(scalers)}")
    optimizer_list = _as_list("optimizers", optimizers, Optimizer)
    if not all(hasattr(optimizer, "_amp") for optimizer in optimizer_list):
        raise RuntimeError("each optimizer must have gone through amp.initialize")
    steppers, scaler = [optimizer._amp for optimizer in optimizer_list], scalers[loss_id]
    has_masters = any(stepper.options.master_weights for stepper in steppers)
    if scaler.scale == 1.0 and not scaler.dynamic and not has_masters:
        yield loss.float()
        return

    weights: dict[Weight, None] = {}
    for stepper in steppers:
        weights.update(dict.fromkeys(own := stepper.weights()))
        stepper.delayed_scaler = scaler
        if stepper.overflowed:  # the step is lost; its infinities must not lower the scale again
            for weight in own:
                weight.clear_gradients()
    scale_gradients(weights, scaler.scale)
    yield loss.float() * scaler.scale
    # Under `no_sync`, a gradient moved to its master would never be all-reduced.
    if not (delay_unscale or (has_masters and Forward.unsynchronized)):
        finish_backward(steppers, scaler)


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that the optimizer updates, whose gradients are the ones to clip."""
    if hasattr(optimizer, "_amp"):
        for weight in optimizer._amp.weights():
            weight.follow_parameter()
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The loss scales, in Apex's layout."""
    state = {} if destination is None else destination
    for index, scaler in enumerate(_current_scalers()):
        state[f"loss_scaler{index}"] = {"loss_scale": scaler.scale, "unskipped": scaler.unskipped}
    return state


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the loss scales, after `initialize`. A loss that the checkpoint lacks keeps its scale."""
    if unexpected := [key for key in state_dict if not key.startswith("loss_scaler")]:
        raise RuntimeError(f"state_dict has the keys {unexpected}, but must come from amp.state_dict")
    for index, scaler in enumerate(_current_scalers()):
        if saved := state_dict.get(f"loss_scaler{index}"):
            scaler.scale, scaler.unskipped = float(saved["loss_scale"]), int(saved["unskipped"])
