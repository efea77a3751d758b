"""The interface of a step policy, which is also the policy that counts batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, cast

import torch
from torch import nn
from torch.utils.data import DataLoader

from paceline._internal.core.kwargs_handlers import GradientAccumulationPlugin
from paceline._internal.data.iteration import LoaderIteration, LoaderListener
from paceline._internal.loop.accumulation import Accumulation
from paceline._internal.loop.loss_weighting import Contribution, LossWeighting, Weight
from paceline._internal.loop.prepared import Prepared
from paceline._internal.loop.seeds import LoaderSeeds
from paceline._internal.loop.usage_warnings import UsageWarnings
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.strategies.base import RunShape, Strategy

NOTHING = nullcontext()


class StepPolicy(Accumulation):
    """Decides which batches make an optimizer step, and what each counts for.

    Here a step is `gradient_accumulation_steps` batches on each rank. `GlobalBatchSteps` is the other policy.

    Attributes:
        is_mid_step: Gradients are accumulated that no optimizer has used yet.
        repeats_unfinished_step: After a checkpoint in the middle of a step, a resumed run starts that step again.
    """

    repeats_unfinished_step = False

    def __init__(
        self, plugin: GradientAccumulationPlugin, owner: LoaderListener, strategy: Strategy, prepared: Prepared
    ) -> None:
        super().__init__(plugin, owner)
        self.usage = UsageWarnings(prepared)
        self.weighting = LossWeighting(strategy)
        self.is_mid_step = False
        self._strategy = strategy
        self._prepared = prepared
        self._backwards = 0

    @property
    def scales_provisionally(self) -> bool:
        """Whether gradients get their true size only at the end of a step."""
        return self.weighting.reference is not None

    def restart(self, count: int = 0) -> None:
        """Forget any step that is under way."""
        self.reset(count)
        self.weighting.reset()
        self.is_mid_step = False

    def refuse_rank_dependent(self, what: str, fix: str, error: type[Exception] | None = None) -> None:
        """Raise if the result must be the same on any number of ranks, since with `what` it would not be."""

    def run_shape(self, scheduler_advances: int) -> RunShape:
        return RunShape(self.num_steps, scheduler_advances)

    def seed_chooser(self, seeds: LoaderSeeds, loader: DataLoader[Any], seed: int | None) -> Callable[[], int] | None:
        """The function that gives the seed of a loader's epochs, if the policy seeds them."""
        return None

    def steps_per_epoch(self, loader: DataLoader[Any]) -> int:
        """Counts for a prepared loader. Raises `TypeError` if it has no length."""
        return math.ceil(len(cast(Sized, loader)) / self.num_steps)

    def batch_begins(self) -> None:
        """The loop is about to get a batch."""

    def batch_ends(self, current: LoaderIteration) -> None:
        """The loop has finished with its batch."""

    def block_context(self, models: tuple[nn.Module, ...]) -> AbstractContextManager[Any]:
        """What surrounds an `accumulate` block that has just been entered."""
        return NOTHING if self._sync or self.plugin.sync_each_batch else self._without_sync(models)

    def contribution(
        self, current: LoaderIteration | None, weight: Weight | None, in_block: bool, in_no_sync: bool
    ) -> Contribution:
        """What a call of `backward` counts for."""
        self._backwards += 1
        batches = self.num_steps * self._strategy.data_group.size
        return Contribution(
            window=tuple(map(id, self.models)),
            batch=("block", self.blocks) if in_block else ("call", self._backwards),
            weight=weight,
            fraction=1 / batches,
            is_padding=current is not None and current.info.is_padding,
            ends_step=self._sync and not in_no_sync,
            batches=batches,
            parameters=self._window_parameters,
        )

    def after_backward(self, current: LoaderIteration | None) -> None:
        """A backward pass is over, and its gradients are scaled."""

    def state_dict(self) -> dict[str, Any]:
        """What the policy has learned about the loop, as entries of a rank's state in a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`state` is a rank's state, which may lack those entries."""

    def allows_step(self, optimizer: AcceleratedOptimizer) -> bool:
        if not self._sync:
            self.usage.note_wait(optimizer, self.num_steps)
        return self._sync

    def allows_zero_grad(self, optimizer: AcceleratedOptimizer) -> bool:
        if self._sync and self.usage.holds_gradients(optimizer):
            if self.is_mid_step:
                self.usage.note_early_zero_grad()
            self.usage.note_settled(optimizer)
        if self._sync:
            self.weighting.note_zero_grad(optimizer)
        return self._sync

    def step_context(self, optimizer: AcceleratedOptimizer) -> AbstractContextManager[Any]:
        """What surrounds an optimizer's update."""
        return NOTHING

    def _without_sync(self, models: Any) -> ExitStack:
        with ExitStack() as stack:
            for model in models:
                stack.enter_context(self._strategy.no_sync(model))
            return stack.pop_all()

    def _window_parameters(self) -> list[torch.Tensor]:
        own = {parameter for model in self.models for parameter in model.parameters()}
        others = {p for model in self.other_models() for p in model.parameters() if p not in own}
        return [parameter for parameter in self._prepared.parameters(frozen_too=True) if parameter not in others]
