"""Pickling objects for other ranks.

Plain pickle rebuilds a tensor on its sender's device, where the receiver would open a context and hold memory.
"""

from __future__ import annotations

import io
import pickle
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

_own_device: ContextVar[torch.device] = ContextVar("own_device")


def dumps(item: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(item)
    return file.getvalue()


def loads(data: bytes | memoryview, device: torch.device) -> Any:
    """Tensors that were on a device of the same type as `device` arrive on `device`."""
    _own_device.set(device)
    return pickle.loads(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or item.is_cpu or item.is_meta:
            return NotImplemented
        if isinstance(item, nn.Parameter) or hasattr(item, "__tensor_flatten__"):
            return NotImplemented  # These pickle as the plain tensors inside them.
        return _to_device, (item.detach().to("cpu"), item.device.type, item.requires_grad, vars(item))


def _to_device(tensor: torch.Tensor, device_type: str, requires_grad: bool, attributes: dict[str, Any]) -> torch.Tensor:
    own = _own_device.get()
    moved = tensor.to(own if own.type == device_type else device_type).requires_grad_(requires_grad)
    vars(moved).update(attributes)
    return moved
