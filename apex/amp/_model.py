"""What `initialize` does to a model: casts its tensors, and wraps its forward in casts or autocast."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from apex.amp._options import Options

HALF_DTYPES = (torch.float16, torch.bfloat16)


def cast_floats(values: Any, dtype: torch.dtype) -> Any:
    """Cast the floating tensors in nested containers, and any batch object that has a `to`."""

    def cast(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(dtype) if value.is_floating_point() else value
        return value.to(dtype) if hasattr(value, "to") and not isinstance(value, nn.Module) else value

    return tree_map(cast, values)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value


def _widen_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Keep checkpoints in float32, so that they do not depend on the level."""
    for name in (*module._parameters, *module._buffers):
        if prefix + name in state and not isinstance(state[prefix + name], nn.Parameter):  # keep_vars
            state[prefix + name] = _widen(state[prefix + name])


def _cast_module(module: nn.Module, dtype: torch.dtype) -> None:
    parameters = list(module.parameters(recurse=False))
    for tensor in (*parameters, *(p.grad for p in parameters), *module.buffers(recurse=False)):
        if tensor is not None and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()
    if dtype in HALF_DTYPES:
        module._register_state_dict_hook(_widen_state)


class Forward:
    """A model's forward with its casts. Unlike a closure, it follows the model into copies and pickles."""

    # Whether the latest forward of any model ran under DistributedDataParallel's `no_sync`.
    unsynchronized = False

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        options: Options,
        output_dtype: torch.dtype | None,
    ) -> None:
        self.model, self.options, self.output_dtype = model, options, output_dtype
        self.__wrapped__ = forward  # where `inspect.signature` looks, as transformers' Trainer needs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.options.master_weights and torch.is_grad_enabled():
            parallel = DistributedDataParallel._get_active_ddp_module()
            Forward.unsynchronized = parallel is not None and not parallel.require_backward_grad_sync
        if self.options.cast_model_type is not None:
            args, kwargs = cast_floats((args, kwargs), self.options.cast_model_type)
        if self.options.patch_torch_functions:
            tensors = itertools.chain(self.model.parameters(), args, kwargs.values())
            device_type = next((t.device.type for t in tensors if isinstance(t, Tensor)), "cpu")
            with torch.autocast(device_type, torch.float16):
                output = self.__wrapped__(*args, **kwargs)
        else:
            output = self.__wrapped__(*args, **kwargs)
        # The loss is computed outside, where nothing else would widen it.
        return (
            tree_map(_widen, output) if self.output_dtype is None else cast_floats(output, self.output_dtype)
        )

    def install(self) -> None:
        vars(self.model).update(forward=self, _replicate_for_data_parallel=self.replicate)

    def replicate(self) -> nn.Module:
        """DataParallel copies a model's attributes, and each copy must run on its own parameters."""
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        Forward(replica, type(replica).forward.__get__(replica), self.options, self.output_dtype).install()
        return replica


def check_model(model: nn.Module) -> None:
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        raise RuntimeError(f"the model is a {type(model).__name__}, but must be wrapped after amp.initialize")
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float16:
            raise RuntimeError(
                f"{name} is float16, but amp.initialize takes a float32 model and casts it itself"
            )


def prepare_model(model: nn.Module, options: Options, output_dtype: torch.dtype | None) -> None:
    if options.cast_model_type is not None:
        for module in model.modules():
            if not (options.keep_batchnorm_fp32 and isinstance(module, _BatchNorm)):
                _cast_module(module, options.cast_model_type)
    forward = model.forward.__wrapped__ if isinstance(model.forward, Forward) else model.forward
    Forward(model, forward, options, output_dtype).install()
