"""Building a model without giving its parameters any memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from paceline._internal.bigmodel.devices import Device, as_device
from paceline._internal.bigmodel.tensors import META, Replacements, bare, placed

# torch's registration hooks are global. This confines each block to its own thread, and lets the innermost decide.
_innermost: ContextVar[object] = ContextVar("init_on_device", default=None)


@contextmanager
def init_empty_weights(include_buffers: bool | None = None) -> Iterator[None]:
    """Modules built in this block get their parameters on the meta device. Ties between them are kept.

    Args:
        include_buffers: Put buffers, and every other new tensor, on the meta device too.

    Example:
        ```python
        import torch
        from paceline import init_empty_weights

        with init_empty_weights():
            model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(100)))
        print(model[0].weight.device)  # meta: these 6.7 GB of weights take no memory.
        ```
    """
    with init_on_device(META, include_buffers):
        yield


@contextmanager
def init_on_device(device: Device, include_buffers: bool | None = None) -> Iterator[None]:
    """Modules built in this block get their parameters on a given device.

    Args:
        device: That device.
        include_buffers: Put buffers, and every other new tensor, there too.
    """
    target, replacements = as_device(device), Replacements()

    def relocate(module: nn.Module, name: str, tensor: Tensor | None) -> Any:
        if _innermost.get() is not replacements or tensor is None or tensor.device == target:
            return None
        if nn.parameter.is_lazy(tensor):
            return None
        return replacements.of(tensor, lambda: placed(tensor, bare(tensor), target))

    with ExitStack() as stack:
        stack.callback(_innermost.reset, _innermost.set(replacements))
        stack.enter_context(register_module_parameter_registration_hook(relocate))
        if include_buffers:
            stack.enter_context(register_module_buffer_registration_hook(relocate))
            stack.enter_context(torch.device(target))
        yield
