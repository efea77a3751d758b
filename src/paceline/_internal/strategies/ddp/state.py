"""The state that DDP and ZeRO-1 add to a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from paceline._internal.core.nested import tensors_in
from paceline._internal.optim.zero1.consolidate import whole_outline
from paceline._internal.optim.zero1.sharded_optimizer import sharded_state_of
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.ddp import bucket_order
from paceline._internal.strategies.state.access import OptimizerState, StateAccess
from paceline._internal.strategies.state.saved import SavedState, outline_of


class DDPState(StateAccess):
    def get_rank_state(self, models: Sequence[nn.Module]) -> dict[str, Any]:
        return {"gradient_orders": [bucket_order.arrival_order(model) for model in models]}

    def set_rank_state(self, models: Sequence[nn.Module], state: Mapping[str, Any], group: Group) -> None:
        for model, order in zip(models, state.get("gradient_orders", ()) if group.size > 1 else (), strict=False):
            bucket_order.replay(model, order)


class ZeRO1State(DDPState):
    """Each rank saves and loads the optimizer state of the parameters that it owns."""

    def is_sharded(self, optimizer: Any) -> bool:
        return sharded_state_of(optimizer) is not None

    def why_all_must_save(self, optimizers: Sequence[Any]) -> str | None:
        is_sharded = any(map(self.is_sharded, optimizers))
        return "With shard_optimizer, each process holds a part of the optimizer's state" if is_sharded else None

    def get_optimizer_state(self, optimizer: Any, group: Group, writers: Sequence[int]) -> OptimizerState:
        shard = sharded_state_of(optimizer)
        if shard is None:
            return super().get_optimizer_state(optimizer, group, writers)
        own = shard.contribution()
        whole = {**own, "state": whole_outline(own["state"], group)}
        return OptimizerState(own, outline_of(whole)) if tensors_in(whole["state"]) else OptimizerState(whole)

    def set_optimizer_state(self, optimizer: Any, saved: SavedState) -> None:
        if (shard := sharded_state_of(optimizer)) is not None:
            saved.outline = shard.own_part(saved.outline)
        super().set_optimizer_state(optimizer, saved)

    def _consolidates(self, optimizer: Any) -> bool:
        return not self.is_sharded(optimizer) and super()._consolidates(optimizer)
