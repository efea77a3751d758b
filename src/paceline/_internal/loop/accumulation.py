"""Counting the batches of an optimizer step."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from paceline._internal.core.kwargs_handlers import GradientAccumulationPlugin
from paceline._internal.data.iteration import LoaderIteration, LoaderListener, active_iterations
from paceline._internal.strategies.unwrap import extract_model_from_parallel


class Accumulation:
    """Counts `accumulate` blocks, for each model apart, so that two models with a block each both reach a step.

    Attributes:
        models: Those of the latest block.
        blocks: How many blocks have been entered.
    """

    def __init__(self, plugin: GradientAccumulationPlugin, owner: LoaderListener) -> None:
        self.plugin = plugin
        self.owner = owner
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_counts": dict(self._counts)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _counts=weakref.WeakKeyDictionary(state["_counts"]))

    def reset(self, count: int = 0) -> None:
        self.models: Sequence[nn.Module] = ()
        self.blocks = 0
        self.count = self._first_count = self._bare_count = count
        self._counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._sync = True

    @property
    def num_steps(self) -> int:
        return self.plugin.num_steps or 1

    @num_steps.setter
    def num_steps(self, steps: int) -> None:
        self.plugin.num_steps = steps

    @property
    def sync_gradients(self) -> bool:
        return self._sync

    @sync_gradients.setter
    def sync_gradients(self, sync: bool) -> None:
        self._sync = sync

    def latest_iteration(self) -> LoaderIteration | None:
        return active_iterations.latest_of(self.owner)

    def training_iteration(self) -> LoaderIteration | None:
        """The iteration whose batch a backward belongs to."""
        return active_iterations.latest_of(self.owner)

    def enter(self, models: Sequence[nn.Module]) -> None:
        self.models = models
        self.blocks += 1
        counts = [self._counts.get(model, self._first_count) for model in models] or [self._bare_count]
        count = max(counts) + 1
        current = self.training_iteration()
        if current is not None:
            current.needs_everyone()
        if current is not None and self.plugin.sync_with_dataloader and current.is_last:
            count = 0
        self._sync = count % self.num_steps == 0
        self.count = count
        for model in models:
            self._counts[model] = count
        if not models:
            self._bare_count = count

    def other_models(self) -> list[nn.Module]:
        """Models that accumulate in blocks of their own, apart from the latest block's."""
        if not self.models or len(self._counts) <= len(self.models):
            return []
        own = [extract_model_from_parallel(model, keep_torch_compile=False) for model in self.models]
        return [each for each in self._counts if extract_model_from_parallel(each, keep_torch_compile=False) not in own]
