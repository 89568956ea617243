"""Liger-Kernel's layers as peers. There are none unless the input is on a GPU and Liger is installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

from torch import Tensor

Peers = dict[str, Callable[[Tensor], Tensor]]


def _functions(x: Tensor) -> Any:
    if x.is_cuda and importlib.util.find_spec("liger_kernel"):
        return importlib.import_module("liger_kernel.transformers.functional")
    return None


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Peers:
    if not (liger := _functions(x)):
        return {}
    if bias is None:  # by default it would overwrite the incoming gradient, which the other calls share
        return {"liger": lambda x: liger.liger_rms_norm(x, weight, eps, in_place=False)}
    return {"liger": lambda x: liger.liger_layer_norm(x, weight, bias, eps)}


def softmax(x: Tensor, mask: Tensor, scale: float) -> Peers:
    """Its softmax neither scales nor masks."""
    if not (liger := _functions(x)):
        return {}
    return {"liger": lambda x: liger.liger_softmax((x * scale).masked_fill_(mask, -10000.0))}


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Peers:
    """It rotates queries and keys [batch, heads, sequence, channels] in place: it gets one head of keys."""
    if not (liger := _functions(x)):
        return {}
    keys = x.detach()[:, :, :1].clone().transpose(1, 2)
    # With the sequence as its batch, it needs no copy of x.
    tables = [table[:, 0].expand(-1, x.shape[1], -1).contiguous() for table in (cos, sin)]
    return {"liger": lambda x: liger.liger_rope(x.transpose(1, 2), keys, *tables)[0].transpose(1, 2)}
