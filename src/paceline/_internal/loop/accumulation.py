"""Deciding which batch ends an optimizer step."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

from torch import nn

from paceline._internal.core.errors import UsageError
from paceline._internal.core.kwargs_handlers import GradientAccumulationPlugin
from paceline._internal.data.iteration import LoaderIteration, LoaderListener, open_passes, passes_of
from paceline._internal.loop.prepared import Prepared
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
        if open_passes and open_passes[-1].loader.owner is self.owner:
            return open_passes[-1]
        iterations = passes_of(self.owner)
        return iterations[-1] if iterations else None

    def training_iteration(self) -> LoaderIteration | None:
        """The pass whose batch a backward belongs to."""
        return self.latest_iteration()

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


class LoaderDrivenAccumulation(Accumulation):
    """Under `global_batch_size`, each batch's ticket says whether it ends the step."""

    def __init__(self, plugin: GradientAccumulationPlugin, owner: LoaderListener, prepared: Prepared) -> None:
        super().__init__(plugin, owner)
        self._prepared = prepared

    @property
    def num_steps(self) -> int:
        sharders = (loader.batch_source.sharder for loader in self._prepared.loaders)
        return next((math.ceil(d.batches_per_step / d.num_processes) for d in sharders if d.batches_per_step), 1)

    @num_steps.setter
    def num_steps(self, steps: int) -> None:
        raise UsageError("gradient_accumulation_steps follows from global_batch_size, so it cannot be set.")

    @property
    def sync_gradients(self) -> bool:
        current = self.training_iteration()
        return current is None or current.info.step is None or current.info.step.is_ending

    @sync_gradients.setter
    def sync_gradients(self, sync: bool) -> None:
        raise UsageError("Under global_batch_size the loader decides where a step ends: do not set sync_gradients.")

    def stepping_iterations(self) -> list[LoaderIteration]:
        return [each for each in passes_of(self.owner) if each.info.step is not None]

    def training_iteration(self) -> LoaderIteration | None:
        if len(open_passes) < 2:
            return self.latest_iteration()
        stepping = self.stepping_iterations()
        return next((each for each in stepping if each.trained), stepping[-1]) if stepping else self.latest_iteration()
