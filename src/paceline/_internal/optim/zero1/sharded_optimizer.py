"""One rank's shard of an optimizer.

torch's `ZeroRedundancyOptimizer` cannot stand under this: it builds an optimizer of its own, where scripts, schedulers
and the gradient scaler hold the script's, and it neither keeps earlier state nor loads a checkpoint shard by shard.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

import torch
from torch.optim import Optimizer

from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.optim.step import (
    Proceed,
    Stage,
    StateDict,
    StepCall,
    StepTransform,
    Transforms,
    find_installed,
    installed_on,
)
from paceline._internal.optim.zero1 import gradient_check, supported_optimizers
from paceline._internal.optim.zero1.consolidate import gather_state
from paceline._internal.optim.zero1.param_broadcast import broadcast_parameters
from paceline._internal.optim.zero1.partition import ParamPartition
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group

_CHECKED_STEPS = 2


class ReplicaInfo(Protocol):
    """What is known of the models."""

    def are_averaged(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those whose gradients are averaged over the ranks."""

    def may_differ(self) -> bool:
        """Whether the latest gradients may have been left unaveraged."""


def sharded_state_of(optimizer: Any) -> ShardedOptimizerState | None:
    """The shard of an optimizer, prepared or bare, if it is sharded."""
    return find_installed(optimizer, ShardedOptimizerState)


class ShardedOptimizerState(StepTransform):
    """Shows the optimizer the gradients of this rank's parameters only, so that it keeps state for no others.

    A parameter whose gradient is not averaged has no owner: every rank updates its own, as under plain DDP.

    Args:
        totals: See `ParamPartition`.
    """

    stage = Stage.ZERO1

    def __init__(self, optimizer: Optimizer, group: Group, replicas: ReplicaInfo, totals: list[int]) -> None:
        supported_optimizers.require_shardable(optimizer)
        self.group, self.replicas = group, replicas
        self.owners = ParamPartition(totals)
        self._optimizer = optimizer
        self._steps = 0
        self._warnings = process.Warnings()
        self._gathered: dict[Any, Any] | None = None
        self.assign_owners()
        vars(optimizer)["consolidate_state_dict"] = self._consolidate

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "With shard_optimizer, a copy or a pickle of the optimizer would hold one rank's shard only. Use "
            "accelerator.save_state, or optimizer.consolidate_state_dict() on every rank and then state_dict()."
        )

    def assign_owners(self) -> None:
        """Find owners for new parameters, and drop the state of those that other ranks own."""
        ownerless = [each for each in self._parameters() if each not in self.owners]
        self.owners.assign(self.replicas.are_averaged(ownerless))
        for parameter in filter(self.is_foreign, ownerless):
            self._optimizer.state.pop(parameter, None)

    def is_foreign(self, parameter: torch.Tensor) -> bool:
        """Whether another rank updates it."""
        return self.owners.get(parameter, self.group.rank) != self.group.rank

    def own_part(self, state_dict: Mapping[str, Any]) -> StateDict:
        """A whole state dict, without the state that other ranks keep."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        # The optimizer itself reports a difference in length.
        foreign = {key for key, each in zip(keys, self._parameters(), strict=False) if self.is_foreign(each)}
        return {**state_dict, "state": {key: each for key, each in state_dict["state"].items() if key not in foreign}}

    def contribution(self) -> StateDict:
        """A state dict with what this rank adds to the whole. State that has no owner is rank 0's."""
        optimizer = self._optimizer
        later = Transforms(each for each in installed_on(optimizer) if each.stage > self.stage)
        state_dict = later.state_dict(optimizer, type(optimizer).state_dict(optimizer))
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        owners = {key: self.owners.get(each, 0) for key, each in zip(keys, self._parameters(), strict=True)}
        state = {key: each for key, each in state_dict["state"].items() if owners.get(key, 0) == self.group.rank}
        return {**state_dict, "state": state}

    def gather(self, is_wanted: bool) -> None:
        """Let `state_dict` work until the next step, on the ranks that want it. All ranks call."""
        self._gathered = None
        self._gathered = gather_state(self.contribution()["state"], self.group, is_wanted)

    def forget_gathered(self) -> None:
        self._gathered = None

    def step(self, proceed: Proceed, call: StepCall) -> Any:
        self._gathered = None
        with torch.enable_grad():
            loss = None if call.closure is None else call.closure()
        self.assign_owners()
        parameters = list(dict.fromkeys(self._parameters()))
        owned = [each for each in parameters if each in self.owners]
        updated = [each for each in owned if each.grad is not None]
        if owned and (self._steps < _CHECKED_STEPS or self.replicas.may_differ()):
            gradient_check.require_same_gradients(owned, self.group)
            self._steps += bool(updated)
        elif not owned and any(each.grad is not None for each in parameters):
            self._warnings.once(
                "unsharded",
                f"shard_optimizer cannot shard this {type(self._optimizer).__name__}, so every rank keeps all of "
                "its state: none of its parameters is trained under DDP. Pass their model to prepare().",
            )
        hidden = {each: each.grad for each in filter(self.is_foreign, updated)}
        try:
            for parameter in hidden:
                parameter.grad = None
            with supported_optimizers.declaration_checked(self._optimizer):
                proceed(StepCall(self._optimizer, None))
        finally:
            for parameter, gradient in hidden.items():
                parameter.grad = gradient
        broadcast_parameters(updated, self.owners, self.group)
        return loss

    def on_state_dict(self, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        if not self.owners:
            return state_dict
        if self._gathered is None:
            raise UsageError(
                f"With shard_optimizer, rank {self.group.rank} has only its shard of the optimizer's state. Save with "
                "accelerator.save_state, or first call optimizer.consolidate_state_dict() on every rank. That "
                "brings the whole to rank 0, or with to=None to all, until the next step. For the learning rate, "
                "read optimizer.param_groups."
            )
        return {**state_dict, "state": dict(self._gathered)}

    def before_load(self, optimizer: Optimizer, state_dict: StateDict) -> StateDict:
        self._gathered = None
        return self.own_part(state_dict)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _consolidate(self, to: int | None = 0) -> None:
        if to is not None and to not in range(self.group.size):
            raise SettingError(f"to is {to!r}, but it must be a rank below {self.group.size}, or None for all.")
        self.gather(to in (None, self.group.rank))
