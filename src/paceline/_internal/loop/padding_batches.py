"""Keeping a batch that must count for nothing out of gradients and running statistics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def gradients_discarded(parameters: Iterable[torch.Tensor], unless: torch.Tensor | None = None) -> Iterator[None]:
    """A loss times zero is not enough: a mean over nothing is NaN, and some layers inject gradients of their own.

    `unless` is a condition on the device, which is applied there so that nothing waits for it.
    """

    def discard(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or (unless is not None and gradient.is_sparse):
            return gradient
        return torch.zeros_like(gradient) if unless is None else torch.where(unless.to(gradient.device), gradient, 0)

    handles = [parameter.register_hook(discard) for parameter in parameters]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


class BufferGuard:
    """Lets modules in training mode update copies of their buffers, which are then thrown away."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._originals: dict[nn.Module, dict[str, torch.Tensor]] = {}
        modules = {module for model in models for module in model.modules() if any(True for _ in _buffers(module))}
        self._handles = [module.register_forward_pre_hook(self._lend_copies) for module in modules]

    def restore(self) -> None:
        for module, buffers in self._originals.items():
            current = dict(_buffers(module))
            for name, original in buffers.items():
                # A buffer that has grown is a cache, and the module relies on its new size.
                if name in current and current[name].shape == original.shape:
                    setattr(module, name, original)
        self._originals.clear()

    def remove(self) -> None:
        self.restore()
        for handle in self._handles:
            handle.remove()

    def _lend_copies(self, module: nn.Module, inputs: Any) -> None:
        if module.training and module not in self._originals:
            self._originals[module] = dict(_buffers(module))
            for name, original in self._originals[module].items():
                setattr(module, name, original.clone())


def _buffers(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return module.named_buffers(recurse=False)
