"""A pipeline's state in a checkpoint: that of the whole model and optimizer, of which each rank writes its part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.pipeline.local_part import set_value
from paceline._internal.strategies.pipeline.pipeline import pipeline_of
from paceline._internal.strategies.state.access import Layout, OptimizerState, StateAccess, parameters_of
from paceline._internal.strategies.state.elsewhere import held_elsewhere, is_elsewhere
from paceline._internal.strategies.state.model_tensors import bare
from paceline._internal.strategies.state.saved import Address, Destination, SavedState, map_tensors


class PipelineState(StateAccess):
    """`stages` is this rank's pipeline."""

    def __init__(self, process: DistributedContext, stages: Group) -> None:
        super().__init__(process)
        self._stages = stages

    def layout_of(self, model: nn.Module) -> Layout:
        return "dtensor" if pipeline_of(model) else super().layout_of(model)

    def is_sharded(self, optimizer: Any) -> bool:
        return True

    def allocate(self, model: nn.Module) -> None:
        for parameter in model.parameters() if pipeline_of(model) else ():
            if parameter.is_meta and not is_dtensor(parameter):
                set_value(parameter, torch.empty_like(parameter, device=self.process.device))
        super().allocate(model)

    def set_model_state(
        self, model: nn.Module, saved: SavedState, sources: Mapping[str, str], options: Mapping[str, Any]
    ) -> None:
        if pipeline_of(model) is None:
            return super().set_model_state(model, saved, sources, options)
        module = bare(model)
        live = module.state_dict()
        own = {source: live.get(name) for name, source in sources.items() if not is_elsewhere(live.get(name))}
        targets = {source: live.get(name) for name, source in sources.items() if source not in own}
        targets |= {source: each for source, each in own.items() if is_dtensor(each)}
        loaded = saved.read(lambda address, _: targets.get(address[0]))
        state = type(live)((name, loaded[source]) for name, source in sources.items())
        vars(state).update(vars(live))
        module.load_state_dict(state, **options)

    def get_optimizer_state(self, optimizer: Any, group: Group, writers: Sequence[int]) -> OptimizerState:
        state, parameters = super().get_optimizer_state(optimizer, group, writers).state_dict, parameters_of(optimizer)
        own = {at: each for at, each in state["state"].items() if not isinstance(at, int) or parameters[at].numel()}
        entries: dict[Any, Any] = {}
        for theirs in self._stages.all_gather_object("a pipeline's optimizer", _marked(own)):
            entries |= theirs
        whole = dict(sorted((entries | own).items(), key=lambda entry: entry[0] if isinstance(entry[0], int) else -1))
        return OptimizerState({**state, "state": whole})

    def set_optimizer_state(self, optimizer: Any, saved: SavedState) -> None:
        keys = (key for group in saved.outline["param_groups"] for key in group["params"])
        absent = {key for key, each in zip(keys, parameters_of(optimizer), strict=False) if not each.numel()}
        super().set_optimizer_state(optimizer, _OwnOptimizerState(saved, absent))

    def get_object_state(self, owner: Any) -> Any:
        """A copy of the model's parameters, as in a weight average, is empty where other stages have the values."""
        state, filled = super().get_object_state(owner), dict[Address, Any]()
        map_tensors(lambda address, each: each.numel() and filled.setdefault(address, each), state)
        for theirs in self._stages.all_gather_object("a pipeline's objects", _marked(filled)):
            filled = theirs | filled
        return map_tensors(lambda address, each: each if each.numel() else filled.get(address, each), state)

    def set_object_state(self, owner: Any, saved: SavedState, beside_shards: bool) -> None:
        live: dict[Address, Any] = {}
        if beside_shards:
            map_tensors(live.setdefault, owner.state_dict())

        def destination(address: Address, like: torch.Tensor) -> torch.Tensor | None:
            own = live.get(address)
            if own is not None and own.shape == (0, *like.shape[1:]) and like.numel():
                return held_elsewhere(like.shape, like.dtype)
            return torch.zeros_like(own) if is_dtensor(own) else None

        loaded = saved.read(destination if live else None)
        owner.load_state_dict(map_tensors(lambda at, each: live[at] if is_elsewhere(each) else each, loaded))


class _OwnOptimizerState(SavedState):
    """Without the entries in `absent`. Every rank still goes through all of them, since reading may be collective."""

    def __init__(self, saved: SavedState, absent: set[Any]) -> None:
        self.source, self.outline, self._saved, self._absent = saved.source, saved.outline, saved, absent

    def read(self, destination: Destination | None = None) -> Any:
        def place(address: Address, like: torch.Tensor) -> torch.Tensor | None:
            if address[0] == "state" and address[1] in self._absent:
                return held_elsewhere(like.shape, like.dtype)
            return destination(address, like) if destination else None

        state = self._saved.read(place)
        return {**state, "state": {key: each for key, each in state["state"].items() if key not in self._absent}}


def _marked(state: Any) -> Any:
    return map_tensors(lambda _, each: held_elsewhere(each.shape, each.dtype), state)
