"""Saved state as a strategy sees it: first an outline, and then the values, read into tensors of its choice."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch

from paceline._internal.core.nested import is_container, rebuild
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_slices, local_tensor

# The keys and indices that lead to a tensor in a nested state.
Address = tuple[Any, ...]
# Gives the tensor that a saved one is read into, or None to get the whole tensor on the CPU.
Destination = Callable[[Address, torch.Tensor], torch.Tensor | None]


class SavedState(ABC):
    """One object's saved state, whatever layout saved it.

    Attributes:
        source: Where it comes from, for messages.
        outline: The state. Its tensors have shapes and dtypes, but may have no values.
    """

    source: str
    outline: Any

    @abstractmethod
    def read(self, destination: Destination | None = None) -> Any:
        """The state that `outline` describes now, with its values."""


def map_tensors(function: Callable[[Address, Any], Any], state: Any, address: Address = ()) -> Any:
    """The same structure, with `function(address, tensor)` in place of each tensor."""
    if isinstance(state, torch.Tensor):
        return function(address, state)
    if not is_container(state):
        return state
    items = state.items() if isinstance(state, Mapping) else enumerate(state)
    return rebuild(state, [map_tensors(function, value, (*address, key)) for key, value in items])


def outline_of(state: Any) -> Any:
    """The same structure, with a tensor on the meta device in place of each tensor."""
    return map_tensors(lambda _, tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), state)


@torch.no_grad()
def fill(target: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Copy a whole tensor into `target`, or into a DTensor this rank's shard of it."""
    if is_dtensor(target):
        if target.device_mesh.get_coordinate() is None:
            return target
        whole = whole[local_slices(target)]
    if whole.numel():
        local_tensor(target).copy_(whole)
    return target
