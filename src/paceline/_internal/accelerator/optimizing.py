"""The Accelerator's part in `optimize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings.optimizations import MEMORY_BUDGET, NAMES, OPTIMIZE
from paceline._internal.optimizations.report import OptimizationReport

if TYPE_CHECKING:
    from paceline._internal.optimizations.manager import Optimizations


class Optimizing(AcceleratorBase):
    _optimizations: Optimizations | None = None

    def _set_up_optimizing(
        self, optimize: bool | str | Sequence[str] | None, memory_budget: float | str | None
    ) -> None:
        chosen, budget = OPTIMIZE.resolve(optimize), MEMORY_BUDGET.resolve(memory_budget).value
        if budget is None and "memory_budget" in chosen.value and chosen.value != NAMES:
            raise SettingError(f"{chosen} names memory_budget, but none is set. Add memory_budget=0.8, for example.")
        if names := [name for name in NAMES if (budget if name == "memory_budget" else name in chosen.value)]:
            # Importing this imports torch's compiler, which takes seconds.
            from paceline._internal.optimizations.manager import Optimizations

            self._optimizations = Optimizations(self._loop, names, budget)
            self._loop.callbacks.add(self._optimizations)

    def optimization_report(self) -> OptimizationReport:
        """What `optimize` has kept and dropped, and why. It is complete after the first optimizer step.

        Returns:
            A list that prints as a table, and is the same on every rank. It has a dict for each optimisation of each
            model, with the keys `model`, `name`, `kept`, `reason`, `speedup`, `saved_bytes` and `difference`. What was
            not measured is `None`.
        """
        return OptimizationReport() if self._optimizations is None else self._optimizations.report()


def optimizations_of(accelerator: Optimizing) -> Optimizations | None:
    return vars(accelerator).get("_optimizations")
