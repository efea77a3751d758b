"""Moving whole tensors between rank 0 and their shards, one at a time, so that the device needs little room."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.state.elsewhere import is_elsewhere
from paceline._internal.strategies.state.saved import Address, Destination, SavedState, fill, map_tensors, outline_of


def gather_state(state: Any, world: Group, everywhere: bool = False) -> Any:
    """Whole tensors on rank 0's CPU, and an empty dict on the other ranks. Tied tensors stay tied."""
    keeps = everywhere or world.rank == 0
    copies: dict[int, torch.Tensor | None] = {}
    sources = _sources(state, world)

    def gather(address: Address, tensor: Any) -> torch.Tensor | None:
        if id(tensor) not in copies:
            whole = tensor.detach().to(world.device).full_tensor() if is_dtensor(tensor) else tensor.detach()  # type: ignore[attr-defined]
            if (source := sources.get(address)) is not None and (source or everywhere):
                room = torch.empty(whole.shape, dtype=whole.dtype, device=world.device)
                whole = world.broadcast(room.copy_(whole) if world.rank == source else room, source)
            copies[id(tensor)] = whole.to("cpu", copy=True) if keeps else None
        return copies[id(tensor)]

    gathered = map_tensors(gather, state)
    return gathered if keeps else {}


def _sources(state: Any, world: Group) -> dict[Address, int]:
    """For each tensor that some ranks lack, as the stages of a pipeline do, the first rank that has it."""
    lacks: dict[Address, bool] = {}
    map_tensors(lambda address, tensor: lacks.setdefault(address, is_elsewhere(tensor)), state)
    if not world.all_reduce(torch.tensor(int(any(lacks.values())), device="cpu"), "max"):
        return {}
    own = torch.tensor([(world.size if each else world.rank, not each) for each in lacks.values()], device="cpu")
    found = zip(lacks, world.all_reduce(own, "min").tolist(), strict=True)
    return {address: first for address, (first, have_all) in found if not have_all}


class BroadcastState(SavedState):
    """A state that only rank 0 needs to have. All ranks make the same calls."""

    def __init__(self, state: Any, source: str, world: Group) -> None:
        self.source, self._state, self._world = source, state, world
        self.outline = world.broadcast_object(outline_of(state))

    def receive(self, address: Address) -> torch.Tensor:
        """One whole tensor, on the device."""
        world = self._world
        like = functools.reduce(operator.getitem, address, self._state if world.rank == 0 else self.outline)
        whole = torch.empty(like.shape, dtype=like.dtype, device=world.device)
        if world.rank == 0:
            whole.copy_(like.detach())
        return world.broadcast(whole) if whole.numel() else whole

    def read(self, destination: Destination | None = None) -> Any:
        def place(address: Address, saved: torch.Tensor) -> torch.Tensor:
            target, whole = destination(address, saved) if destination else None, self.receive(address)
            return whole.cpu() if target is None else fill(target, whole)

        return map_tensors(place, self.outline)
