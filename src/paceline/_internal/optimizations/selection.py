"""Choosing one model's optimisations at its first batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from paceline._internal.core.nested import send_to_device
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.optimizations.base import Decision, Optimization
from paceline._internal.optimizations.trial.comparison import TrialError, Trials
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.state.model_tensors import bare

Record = dict[str, dict[str, Any]]


class Selection:
    """The trials run when the script first calls the model with gradients on, just before that call.

    Attributes:
        is_final: The decisions have passed their review, or come from a checkpoint.
    """

    def __init__(self, prepared: nn.Module, loop: StepCoordinator, kinds: Sequence[type[Optimization]]) -> None:
        self.prepared, self._strategy = prepared, loop.strategy
        self.decisions: dict[str, Decision] = {}
        self.is_final = False
        self._candidates = [kind(prepared, loop) for kind in kinds]
        self._applied: list[Optimization] = []
        hook = _BeforeForward(self._select)
        self._hook = prepared.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def review(self) -> None:
        """After the script's own first backward pass."""
        for each in list(self._applied):
            self.decisions[each.name] = each.review(self.decisions[each.name])
            if not self.decisions[each.name].kept:
                each.remove()
                self._applied = [other for other in self._applied if other is not each]
        self.is_final = True

    def record(self) -> Record:
        known = (each for each in self._candidates if each.name in self.decisions)
        return {each.name: dataclasses.asdict(self.decisions[each.name]) | {"options": each.options} for each in known}

    def restore(self, record: Record) -> bool:
        """Do as an earlier run decided, without trials. False if that run was asked for other optimisations."""
        if record.keys() != {each.name for each in self._candidates}:
            return False
        self.remove()
        for each in self._candidates:
            fields = dict(record[each.name])
            each.options = dict(fields.pop("options"))
            decision = Decision(**fields)
            if decision.kept and (obstacle := each.obstacle()):
                warn(f"The saved run used {each.name}, and this one cannot: {obstacle}. Its rounding may differ.")
                decision = Decision(False, obstacle)
            self._settle(each, decision)
        self.is_final = True
        return True

    def remove(self) -> None:
        self._hook.remove()
        while self._applied:
            self._applied.pop().remove()

    def _select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model = bare(self.prepared)
        parameters = list(model.parameters())
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in parameters)
        if not trains or any(map(nn.parameter.is_lazy, parameters)):
            return
        self._hook.remove()
        if self._strategy.process.device.type == "xla":
            self.decisions = {
                each.name: Decision(False, "XLA compiles whole steps itself") for each in self._candidates
            }
            return
        if getattr(self.prepared, "device_ids", None):  # DDP would move them.
            args, kwargs = send_to_device((args, kwargs), self._strategy.process.device)
        trials = Trials(model, self._strategy, args, kwargs)
        for each in self._candidates:
            obstacle = each.obstacle() or (self._strategy.obstacle_to_trials(model) if each.needs_trials else None)
            try:
                decision = Decision(False, obstacle) if (obstacle := trials.first(obstacle)) else each.decide(trials)
            except TrialError as error:
                decision = Decision(False, str(error))
            self._settle(each, decision)
            if decision.kept:
                trials.start_from_current()
        for each in self._applied:
            each.after_trials()

    def _settle(self, optimization: Optimization, decision: Decision) -> None:
        self.decisions[optimization.name] = decision
        if decision.kept:
            optimization.apply()
            self._applied.append(optimization)


class _BeforeForward:
    """A hook that does nothing in a copy of the model, such as one for a moving average."""

    def __init__(self, action: Callable[[tuple[Any, ...], dict[str, Any]], None] | None = None) -> None:
        self._action = action

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        if self._action is not None and not torch.compiler.is_compiling():
            self._action(args, kwargs or {})
