"""Choosing one model's optimisations at its first batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from paceline._internal.core.nested import send_to_device
from paceline._internal.core.torch_private.autograd import is_traced_or_transformed
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.optimizations.base import Decision, Optimization
from paceline._internal.optimizations.loss.chunked_loss import ChunkedLoss
from paceline._internal.optimizations.memory.budget import MemoryBudget
from paceline._internal.optimizations.trial.comparison import TrialError, Trials
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.state.model_tensors import bare

Record = dict[str, dict[str, Any]]


class Selection:
    """The trials run when the script first calls the model with gradients on, just before that call.

    Attributes:
        is_final: The decisions that affect rounding have passed their review, or come from a checkpoint.
    """

    def __init__(self, prepared: nn.Module, loop: StepCoordinator, candidates: Sequence[Optimization]) -> None:
        self.prepared, self._strategy = prepared, loop.strategy
        self.decisions: dict[str, Decision] = {}
        self.is_final = self.is_restored = False
        self._candidates = {each.name: each for each in candidates}
        self._applied: dict[str, Optimization] = {}
        self._untried: list[Optimization] = []
        self._unreviewed: list[Optimization] = []
        self._hook: RemovableHandle | None = None
        self._try_later(candidates)

    @property
    def has_trials_to_come(self) -> bool:
        return bool(self._untried)

    @property
    def awaits_review(self) -> bool:
        return bool(self._unreviewed)

    def review(self) -> None:
        """After the script's own first backward pass."""
        kept, self._unreviewed = [each for each in self._unreviewed if each.name in self._applied], []
        for each in kept:
            self.decisions[each.name] = each.review(self.decisions[each.name])
            if not self.decisions[each.name].kept:
                self._applied.pop(each.name).remove()
        self.is_final = True
        # The memory that was measured with a chunked loss is too little without it.
        if any(each.name == ChunkedLoss.name and each.name not in self._applied for each in kept):
            self._try_later([each for each in self._applied.values() if each.is_exact])

    def record(self) -> Record:
        known = (each for each in self._candidates.values() if each.name in self.decisions)
        return {each.name: dataclasses.asdict(self.decisions[each.name]) | {"options": each.options} for each in known}

    def restore(self, record: Record) -> bool:
        """Do as an earlier run decided, without trials. False if that run was asked for other optimisations."""
        recorded = [each for each in self._candidates.values() if not each.is_exact]
        if record.keys() - {MemoryBudget.name} != {each.name for each in recorded}:
            return False
        self.remove()
        self.decisions = {}
        for each in recorded:
            fields = dict(record[each.name])
            each.options = dict(fields.pop("options"))
            decision = Decision(**fields)
            if decision.kept and (obstacle := self._obstacle(each)):
                warn(f"The saved run used {each.name}, and this one cannot: {obstacle}. Its rounding may differ.")
                decision = Decision(False, obstacle)
            self._settle(each, decision)
        self.is_final = self.is_restored = True
        self._try_later([each for each in self._candidates.values() if each.is_exact])
        return True

    def remove(self) -> None:
        self._try_later([])
        self._unreviewed = []
        while self._applied:
            self._applied.popitem()[1].remove()

    def _try_later(self, candidates: Sequence[Optimization]) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._untried, self._hook = list(candidates), None
        if candidates:
            hook = _BeforeForward(self._select)
            self._hook = self.prepared.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def _obstacle(self, optimization: Optimization) -> str | None:
        if self._strategy.process.device.type == "xla":
            return "XLA compiles whole steps itself"
        # In a pipeline, no optimisation can count on the whole model being on this rank.
        asks = optimization.needs_trials or self._strategy.stage_size < self._strategy.process.world.size
        of_strategy = self._strategy.obstacle_to_trials(bare(self.prepared)) if asks else None
        return optimization.obstacle() or of_strategy

    def _select(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model = bare(self.prepared)
        parameters = list(model.parameters())
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in parameters)
        if not trains or any(map(nn.parameter.is_lazy, parameters)) or is_traced_or_transformed():
            return
        candidates = self._unreviewed = self._untried
        self._try_later([])
        if getattr(self.prepared, "device_ids", None):  # DDP would move them.
            args, kwargs = send_to_device((args, kwargs), self._strategy.process.device)
        trials = Trials(model, self._strategy, args, kwargs)
        for each in candidates:
            if self._applied.pop(each.name, None):
                each.remove()
            try:
                obstacle = trials.first(self._obstacle(each))
                decision = Decision(False, obstacle) if obstacle else each.decide(trials)
            except TrialError as error:
                decision = Decision(False, str(error))
            self._settle(each, decision)
            if decision.kept:
                trials.start_from_current()
            elif isinstance(each, MemoryBudget):
                warn(f"memory_budget={each.budget} has no effect on {type(model).__name__}: {decision.reason}.")
        for each in candidates:
            if each.name in self._applied:
                each.after_trials()

    def _settle(self, optimization: Optimization, decision: Decision) -> None:
        self.decisions[optimization.name] = decision
        if decision.kept:
            optimization.apply()
            self._applied[optimization.name] = optimization


class _BeforeForward:
    """A hook that does nothing in a copy of the model, such as one for a moving average."""

    def __init__(self, action: Callable[[tuple[Any, ...], dict[str, Any]], None] | None = None) -> None:
        self._action = action

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        if self._action is not None and not torch.compiler.is_compiling():
            self._action(args, kwargs or {})
