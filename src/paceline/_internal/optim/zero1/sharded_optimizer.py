"""One process's share of an optimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NoReturn, Protocol

import torch
from torch.optim import Optimizer

from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.optim.zero1 import gradient_check, supported_optimizers
from paceline._internal.optim.zero1.consolidate import gather_state
from paceline._internal.optim.zero1.param_broadcast import ParamBroadcaster
from paceline._internal.optim.zero1.partition import ParamPartition
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group

_ATTRIBUTE = "_paceline_share"
_CHECKED_STEPS = 2


class ReplicaInfo(Protocol):
    """What is known of the models."""

    def are_averaged(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those whose gradients are averaged over the processes."""

    def may_differ(self) -> bool:
        """Whether the latest gradients may have been left unaveraged."""


def sharded_state_of(optimizer: Any) -> ShardedOptimizerState | None:
    """The share of an optimizer, prepared or bare, if it is divided."""
    share: ShardedOptimizerState | None = getattr(optimizer, _ATTRIBUTE, None)
    return share


class ShardedOptimizerState:
    """Takes over methods of the bare optimizer itself, because schedulers, the scaler and scripts hold on to that.

    A parameter whose gradient is not averaged has no owner: every process updates its own, as under plain DDP.

    Args:
        totals: See `ParamPartition`.
    """

    def __init__(self, optimizer: Optimizer, group: Group, replicas: ReplicaInfo, totals: list[int]) -> None:
        supported_optimizers.require_divisible(optimizer)
        self.group, self.replicas = group, replicas
        self.owners = ParamPartition(totals)
        self._optimizer = optimizer
        self._delivery: ParamBroadcaster | None = None
        self._steps = 0
        self._warnings = process.Warnings()
        self._gathered: dict[Any, Any] | None = None
        self._works_in_parts = supported_optimizers.is_torchs(optimizer)
        self._bare_step = _without_hooks(type(optimizer).step)  # They are to run once, and to see every gradient.
        self.deal()

        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            return self._step(closure)

        hooked = Optimizer.profile_hook_step(step)
        vars(hooked)["_wrapped_by_lr_sched"] = True  # `_step` does the job of a scheduler's wrapper.
        vars(optimizer).update(
            {_ATTRIBUTE: self},
            step=MethodType(hooked, optimizer),
            state_dict=self._whole_state_dict,
            load_state_dict=self._load_state_dict,
            consolidate_state_dict=self._consolidate,
            __getstate__=self._refuse_copy,
        )

    def deal(self) -> None:
        """Find owners for new parameters, and drop the state of those that other processes own."""
        ownerless = [each for each in self._parameters() if each not in self.owners]
        self.owners.deal(self.replicas.are_averaged(ownerless))
        for parameter in filter(self.is_foreign, ownerless):
            self._optimizer.state.pop(parameter, None)

    def is_foreign(self, parameter: torch.Tensor) -> bool:
        """Whether another process updates it."""
        return self.owners.get(parameter, self.group.rank) != self.group.rank

    def own_part(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """A whole state dict, without the state that other processes keep."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        # The optimizer itself reports a difference in length.
        foreign = {key for key, each in zip(keys, self._parameters(), strict=False) if self.is_foreign(each)}
        return {**state_dict, "state": {key: each for key, each in state_dict["state"].items() if key not in foreign}}

    def contribution(self) -> dict[str, Any]:
        """A state dict with what this process adds to the whole. State that has no owner is the first process's."""
        state_dict = type(self._optimizer).state_dict(self._optimizer)
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        owners = {key: self.owners.get(each, 0) for key, each in zip(keys, self._parameters(), strict=True)}
        state = {key: each for key, each in state_dict["state"].items() if owners.get(key, 0) == self.group.rank}
        return {**state_dict, "state": state}

    def gather(self, is_wanted: bool) -> None:
        """Let `state_dict` work until the next step, on the processes that want it. All processes call."""
        self._gathered = None
        self._gathered = gather_state(self.contribution()["state"], self.group, is_wanted)

    def forget_gathered(self) -> None:
        self._gathered = None

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        vars(self._optimizer)["_opt_called"] = True
        self._gathered = None
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.deal()
        parameters = list(dict.fromkeys(self._parameters()))
        gradients = {each: each.grad for each in parameters if each.grad is not None}
        if self.owners and (self._steps < _CHECKED_STEPS or self.replicas.may_differ()):
            gradient_check.require_same_gradients([each for each in parameters if each in self.owners], self.group)
            self._steps += any(each in self.owners for each in gradients)
        elif gradients and not self.owners:
            self._warnings.once(
                "undivided",
                f"shard_optimizer cannot divide this {type(self._optimizer).__name__}, so every process keeps all of "
                "its state: none of its parameters is trained under DDP. Pass their model to prepare().",
            )
        try:
            for parameter in gradients:
                parameter.grad = None
            self._update_and_send(gradients)
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
        self._unscale([gradient for each, gradient in gradients.items() if self.is_foreign(each)])
        return loss

    def _update_and_send(self, gradients: dict[torch.Tensor, torch.Tensor]) -> None:
        owned = [each for each in gradients if each in self.owners]
        if self._delivery is None or not self._delivery.suits(owned):
            self._delivery = None  # Frees its buffers first.
            self._delivery = ParamBroadcaster(owned, self.owners, self.group)
        update = functools.partial(self._update, gradients)
        if not self._works_in_parts:
            with supported_optimizers.declaration_checked(self._optimizer):
                update([each for each in gradients if not self.is_foreign(each)])
            self._delivery.run(None)
            return
        if len(owned) < len(gradients):
            update([each for each in gradients if each not in self.owners])
        self._delivery.run(update)

    def _update(self, gradients: dict[torch.Tensor, torch.Tensor], parameters: list[torch.Tensor]) -> None:
        """An optimizer passes over parameters that have no gradient."""
        for parameter in parameters:
            parameter.grad = gradients[parameter]
        self._bare_step(self._optimizer)
        for parameter in parameters:
            parameter.grad = None

    @torch.no_grad()
    def _unscale(self, gradients: list[torch.Tensor]) -> None:
        """Under fp16, a fused kernel leaves the gradients that it has used at their true size. Make the rest match."""
        given = vars(self._optimizer)
        if gradients and given.get("grad_scale") is not None:
            divisor = torch.where(given["found_inf"] > 0, 1.0, given["grad_scale"])
            torch._foreach_div_(gradients, divisor.reshape(()).to(gradients[0].device))

    def _consolidate(self, to: int | None = 0) -> None:
        if to is not None and to not in range(self.group.size):
            raise SettingError(f"to is {to!r}, but it must be a rank below {self.group.size}, or None for all.")
        self.gather(to in (None, self.group.rank))

    def _whole_state_dict(self) -> dict[str, Any]:
        if not self.owners:
            return type(self._optimizer).state_dict(self._optimizer)
        if self._gathered is None:
            raise UsageError(
                f"With shard_optimizer, rank {self.group.rank} has only its share of the optimizer's state. Save with "
                "accelerator.save_state, or first call optimizer.consolidate_state_dict() on every process. That "
                "brings the whole to rank 0, or with to=None to all, until the next step. For the learning rate, "
                "read optimizer.param_groups."
            )
        return {**self.contribution(), "state": dict(self._gathered)}

    def _load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self._gathered = None
        type(self._optimizer).load_state_dict(self._optimizer, self.own_part(state_dict), *args, **kwargs)

    def _refuse_copy(self) -> NoReturn:
        raise UsageError(
            "With shard_optimizer, a copy or a pickle of the optimizer would hold one process's share only. Use "
            "accelerator.save_state, or optimizer.consolidate_state_dict() on every process and then state_dict()."
        )


def _without_hooks(step: Any) -> Any:
    return step.__wrapped__ if getattr(step, "hooked", False) else step
