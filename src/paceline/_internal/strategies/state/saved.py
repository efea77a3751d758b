"""Saved state as a strategy sees it: first an outline, and then the values, read into tensors of its choice."""

from __future__ import annotations

import copy
import functools
import operator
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

    def read_part(self, outline: Any) -> Any:
        """The values of some of the outline, which keeps the keys that lead to them."""
        part = copy.copy(self)
        part.outline = outline
        return part.read()

    def read_at(self, address: Address) -> Any:
        outline = functools.reduce(operator.getitem, address, self.outline)
        for key in reversed(address):
            outline = {key: outline}
        return functools.reduce(operator.getitem, address, self.read_part(outline))

    def read_flat(self, address: Address, start: int, stop: int) -> torch.Tensor:
        """These elements of one tensor, as it would be if flattened."""
        whole: torch.Tensor = self.read_at(address)
        return whole.reshape(-1)[start:stop]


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
