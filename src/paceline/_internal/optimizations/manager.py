"""One Accelerator's optimisations: when they are chosen, reported, saved and restored."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.optimizations.base import Optimization
from paceline._internal.optimizations.channels_last import ChannelsLast
from paceline._internal.optimizations.compiled.compile import Compile
from paceline._internal.optimizations.compiled.cuda_graphs import CudaGraphs
from paceline._internal.optimizations.loss.chunked_loss import ChunkedLoss
from paceline._internal.optimizations.memory.budget import MemoryBudget
from paceline._internal.optimizations.report import OptimizationReport
from paceline._internal.optimizations.selection import Record, Selection
from paceline._internal.optimizations.tf32 import TF32
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.state.model_tensors import bare

# In the order of their trials. Those that save memory come first, so that the later trials fit.
KINDS: tuple[type[Optimization], ...] = (ChunkedLoss, MemoryBudget, TF32, ChannelsLast, Compile, CudaGraphs)
# A model that has not been called after so many optimizer steps is probably used through another method.
_STEPS_TO_WAIT = 10


class Optimizations(InternalCallback):
    def __init__(self, loop: StepCoordinator, names: Sequence[str], budget: str | None = None) -> None:
        self._loop, self._budget = loop, budget
        self._kinds = [kind for kind in KINDS if kind.name in names]
        self._selections: list[Selection] = []
        # Of each model whose decisions are final, by its place among the prepared models.
        self._records: dict[int, tuple[str, Record]] = {}
        self._is_restored = False
        self.is_saved = not all(kind.is_exact for kind in self._kinds)

    def __getstate__(self) -> dict[str, Any]:
        """Copies of the models are plain."""
        return vars(self) | {"_selections": [], "_records": {}}

    def add(self, prepared: nn.Module) -> None:
        """A model has been prepared for training."""
        index = next((i for i, each in enumerate(self._selections) if bare(each.prepared) is bare(prepared)), None)
        if index is not None and self._selections[index].prepared is prepared:
            return
        if not self._selections and not self._is_restored:
            self._records = {}
        candidates = [kind(prepared, self._loop) for kind in self._kinds]
        for each in candidates:
            if isinstance(each, MemoryBudget) and self._budget is not None:
                each.budget = self._budget
        if index is None:
            index = len(self._selections)
        else:  # It has come in another wrapper.
            self._selections[index].remove()
        self._selections[index : index + 1] = [Selection(prepared, self._loop, candidates)]
        self._restore(index)

    def report(self) -> OptimizationReport:
        records = self._records | {index: self._entry(each) for index, each in enumerate(self._selections)}
        return _report_of(records)

    def after_optimizer_step(self) -> None:
        for index, each in enumerate(self._selections):
            if each.awaits_review:
                each.review()
                self._records[index] = self._entry(each)
                if not each.has_trials_to_come:
                    self._print(index)
            elif each.has_trials_to_come and self._loop.steps == _STEPS_TO_WAIT and self._is_trained(each.prepared):
                warn(
                    f"{type(bare(each.prepared)).__name__} trains without optimize and memory_budget so far. They "
                    "start at a call of the prepared model with gradients on, as in model(batch), in eager code."
                )

    def after_reset(self) -> None:
        self.on_teardown()
        self._is_restored = False

    def on_teardown(self) -> None:
        while self._selections:
            self._selections.pop().remove()

    def state_dict(self) -> dict[str, Any]:
        return {"models": [[index, *entry] for index, entry in self._records.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The models may be prepared before or after this."""
        self._records, self._is_restored = {index: (name, record) for index, name, record in state["models"]}, True
        for index in range(len(self._selections)):
            self._restore(index)

    def _restore(self, index: int) -> None:
        selection = self._selections[index]
        if index not in self._records:
            if selection.is_final:
                self._records[index] = self._entry(selection)
        elif selection.restore(self._records[index][1]):
            self._records[index] = self._entry(selection)
            if not selection.has_trials_to_come:
                self._print(index)
        else:
            warn(
                "The saved run was given another list for optimize, so this one chooses anew. Its rounding may differ."
            )
            del self._records[index]

    def _entry(self, selection: Selection) -> tuple[str, Record]:
        return type(bare(selection.prepared)).__name__, selection.record()

    def _is_trained(self, prepared: nn.Module) -> bool:
        return not set(prepared.parameters()).isdisjoint(
            each for each in self._loop.latest_optimizer.parameters() if each.requires_grad
        )

    def _print(self, index: int) -> None:
        heading = "Paceline has tried these optimisations on"
        if self._selections[index].is_restored:
            heading = "As in the saved run, Paceline uses these optimisations on"
        if self._loop.strategy.process.world.rank == 0:
            table = str(_report_of({index: self._records[index]})).replace("\n", "\n  ")
            print(f"{heading} {self._records[index][0]}:\n  {table}", file=sys.stderr, flush=True)


def _report_of(records: dict[int, tuple[str, Record]]) -> OptimizationReport:
    return OptimizationReport(
        {"model": model, "name": name, **{key: value for key, value in fields.items() if key != "options"}}
        for _, (model, record) in sorted(records.items())
        for name, fields in record.items()
    )
