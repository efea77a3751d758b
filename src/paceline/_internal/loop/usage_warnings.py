"""Noticing loops that run, but do not train as their author thinks."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from paceline._internal.core.paths import PACKAGE_FOLDER
from paceline._internal.loop.prepared import Prepared
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.runtime.process import Warnings

# These count as libraries also where they run from a checkout.
_TRAINERS = ("transformers", "trl", "sentence_transformers")


def calling_library() -> str | None:
    """The installed package that has called Paceline, if it was not the user's code. They cannot change that call."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(str(PACKAGE_FOLDER)):
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(frame.f_code.co_filename).parts)
    return package if is_installed or package in _TRAINERS else None


@dataclass
class _Record:
    """What has happened since an optimizer last stepped."""

    held_before: int = 0
    waits: int = 0
    learning_rate: Any = None


class UsageWarnings:
    def __init__(self, prepared: Prepared) -> None:
        self.warnings = Warnings()
        self._prepared = prepared
        self._held = 0
        self._records: dict[AcceleratedOptimizer, _Record] = {}

    def forget_optimizers(self) -> None:
        self._records.clear()

    def note_held_backward(self) -> None:
        self._held += 1

    def note_settled(self, optimizer: AcceleratedOptimizer) -> None:
        """The optimizer has used, or dropped, the gradients that were held."""
        self._records[optimizer] = _Record(self._held)

    def holds_gradients(self, optimizer: AcceleratedOptimizer) -> bool:
        return self._held > self._record(optimizer).held_before

    def note_early_zero_grad(self) -> None:
        self.warnings.once(
            "early zero_grad",
            "optimizer.zero_grad() comes before optimizer.step() while gradients accumulate, so every batch of a step "
            "but the last is thrown away. Call zero_grad() after step().",
        )

    def check_gradients_survived(self) -> None:
        """Called before a backward that adds to an earlier one."""
        for optimizer in self._prepared.optimizers:
            if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
                return
        if self._prepared.optimizers:
            self.warnings.once(
                "early zero_grad",
                "The gradients of earlier batches of this step have been thrown away, as model.zero_grad() does. "
                "Use the prepared optimizer's zero_grad(), which waits for the end of the step.",
            )

    def note_wait(self, optimizer: AcceleratedOptimizer, batches_per_step: int) -> None:
        record = self._record(optimizer)
        record.waits += 1
        if batches_per_step > 1 and record.waits > 2 * batches_per_step:
            self.warnings.once(
                "starved optimizer",
                f"An optimizer has been asked to step {record.waits} times, and never at the end of an accumulation, "
                "so its model does not train. Give each optimizer an accumulate block that names its own model only.",
            )

    def check_learning_rate_is_steady(self, optimizer: AcceleratedOptimizer) -> None:
        """Called at each batch of a step, under `global_batch_size`."""
        record, learning_rate = self._record(optimizer), optimizer.param_groups[0].get("lr")
        if isinstance(learning_rate, float) and record.learning_rate not in (None, learning_rate):
            self.warnings.once(
                "unprepared scheduler",
                "The learning rate changed in the middle of an optimizer step, so it depends on the number of "
                "ranks. Pass the scheduler to prepare(), or step it only if accelerator.sync_gradients.",
            )
        record.learning_rate = learning_rate

    def _record(self, optimizer: AcceleratedOptimizer) -> _Record:
        return self._records.get(optimizer) or self._records.setdefault(optimizer, _Record())
