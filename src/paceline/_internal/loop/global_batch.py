"""The step policy of `global_batch_size`, where the loader says which batch ends a step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

from torch import nn
from torch.utils.data import DataLoader

from paceline._internal.core.errors import UsageError
from paceline._internal.core.settings import Resolved, conflict
from paceline._internal.data.batch_info import BatchInfo, StepPosition
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.loop.loose_parameters import LooseParameters
from paceline._internal.loop.loss_weighting import Contribution, Weight
from paceline._internal.loop.seeds import LoaderSeeds
from paceline._internal.loop.step_policy import NOTHING, StepPolicy
from paceline._internal.loop.step_seeding import StepSeeding
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.strategies.base import RunShape


class GlobalBatchSteps(StepPolicy):
    repeats_unfinished_step = True
    scales_provisionally = True

    def __init__(self, setting: Resolved[int | None], *args: Any) -> None:
        super().__init__(*args)
        self.setting = setting
        self.weighting.rounds_alike = self._strategy.precision.mode != "no"
        self._unsynced: ExitStack | None = None
        self._info: BatchInfo | None = None  # Of the latest backward.
        self._asked_to_step: list[AcceleratedOptimizer] = []  # Since that backward.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_unsynced": None, "_info": None}

    @functools.cached_property
    def seeding(self) -> StepSeeding:
        return StepSeeding(self._prepared, self._strategy.process.device, self.usage.warnings)

    @functools.cached_property
    def _loose_parameters(self) -> LooseParameters:
        return LooseParameters(self._prepared)

    def restart(self, count: int = 0) -> None:
        super().restart(count)
        if not self._prepared.optimizers:  # After `free_memory`, the next run has a loop of its own.
            self.seeding.load({})
            vars(self).pop("_loose_parameters", None)

    @property
    def num_steps(self) -> int:
        sharders = (loader.batch_source.sharder for loader in self._prepared.loaders)
        return next((math.ceil(s.batches_per_step / s.num_processes) for s in sharders if s.batches_per_step), 1)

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

    def training_iteration(self) -> LoaderIteration | None:
        if len(active_iterations) > 1 and (stepping := self._stepping_iterations()):
            return next((each for each in stepping if each.trained), stepping[-1])
        return active_iterations.latest_of(self.owner)

    def refuse_rank_dependent(self, what: str, fix: str, error: type[Exception] | None = None) -> None:
        refusal = conflict(what, self.setting, fix)
        raise refusal if error is None else error(str(refusal))

    def run_shape(self, scheduler_advances: int) -> RunShape:
        # The same script must give the same result under any strategy, so no engine may clip unasked.
        return RunShape(self.num_steps, scheduler_advances, has_equal_steps=False, default_clipping=0.0)

    def seed_chooser(self, seeds: LoaderSeeds, loader: DataLoader[Any], seed: int | None) -> Callable[[], int]:
        return seeds.chooser(loader, seed)

    def steps_per_epoch(self, loader: DataLoader[Any]) -> int:
        return cast(PreparedLoader, loader).count_steps()

    def batch_begins(self) -> None:
        """The batch decides whether gradients are sent, since it may be fetched inside an `accumulate` block."""
        self._resume_syncing()
        if not (self.sync_gradients or self.plugin.sync_each_batch):
            self._unsynced = self._without_sync(self._prepared.models)

    def batch_ends(self, current: LoaderIteration) -> None:
        self._resume_syncing()
        self.seeding.batch_ends(current)
        if current.is_last and current.info.step is not None and not current.is_trained_on:
            ranks = current.loader.batch_source.sharder.num_processes
            if current.batches > 1 and 2 * current.info.after <= current.batches * ranks:
                self.usage.warnings.once(
                    "idle evaluation",
                    f"With {self.setting}, half or more of this loader's batches were padding. If it is only for "
                    "evaluation, prepare_data_loader(loader, evaluation_mode=True) keeps every rank busy.",
                )

    def block_context(self, models: tuple[nn.Module, ...]) -> AbstractContextManager[Any]:
        return NOTHING

    def contribution(
        self, current: LoaderIteration | None, weight: Weight | None, in_block: bool, in_no_sync: bool
    ) -> Contribution:
        if current is not None and current.loader.training_error is not None:
            raise current.loader.training_error
        if current is None or current.info.step is None:
            raise UsageError(
                f"With {self.setting}, backward must be called inside a loop over a prepared loader. A batch from "
                "itertools.cycle, list(loader) or a prefetcher may outlive that loop. For an endless stream, put "
                "`for batch in loader` inside `while True`."
            )
        info, step = current.info, current.info.step
        self._check_backward(current, step, in_no_sync)
        self.seeding.before_backward(current)
        is_first = info is not self._info and not step.round
        self._info = info
        self._asked_to_step.clear()
        if is_first:
            if self.is_mid_step:
                self._drop_unfinished_step()
            self.weighting.reset()
            self.is_mid_step = False
        return Contribution(
            window=tuple(map(id, self.models)),
            batch=info.after,
            weight=weight,
            fraction=info.size / step.samples,
            is_padding=info.is_padding,
            ends_step=step.is_ending,
            batches=current.loader.batch_source.sharder.batches_per_step or 1,
            parameters=self._window_parameters,
        )

    def after_backward(self, current: LoaderIteration | None) -> None:
        assert current is not None and current.info.step is not None
        if current.info.step.is_ending and (group := self._strategy.data_group).size > 1:
            self._loose_parameters.average(group)
        self.seeding.after_backward(current)

    def allows_step(self, optimizer: AcceleratedOptimizer) -> bool:
        self.usage.check_learning_rate_is_steady(optimizer)
        if optimizer not in self._asked_to_step:
            self._asked_to_step.append(optimizer)
        current = self._stepping_iteration()
        if current is None:
            return True
        is_ending = cast(StepPosition, current.info.step).is_ending
        (self.seeding.before_step if is_ending else self.seeding.after_step)(current)
        return is_ending

    def allows_zero_grad(self, optimizer: AcceleratedOptimizer) -> bool:
        if is_allowed := self._is_between_steps(optimizer):
            self.weighting.note_zero_grad(optimizer)
        return is_allowed

    def _is_between_steps(self, optimizer: AcceleratedOptimizer) -> bool:
        """Wherever `zero_grad` stands in the loop, it acts before or after a step's gradients, and never among them."""
        current = self.training_iteration()
        if current is None or current.info.step is None:
            return True
        step = current.info.step
        if optimizer in self._asked_to_step and self._info is current.info:
            return step.is_ending
        # After another optimizer's turn, this one's backward is still to come.
        is_before_backward = self._info is not current.info or bool(self._asked_to_step)
        return step.round == 0 if is_before_backward else step.is_ending

    @contextmanager
    def step_context(self, optimizer: AcceleratedOptimizer) -> Iterator[None]:
        yield
        if current := self._stepping_iteration():
            self.seeding.after_step(current)

    def state_dict(self) -> dict[str, Any]:
        return {"draw_purposes": dict(self.seeding.purposes)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seeding.load(state.get("draw_purposes", {}))

    def _stepping_iteration(self) -> LoaderIteration | None:
        current = self.training_iteration()
        return None if current is None or current.info.step is None else current

    def _stepping_iterations(self) -> list[LoaderIteration]:
        return [each for each in active_iterations.of(self.owner) if each.info.step is not None]

    def _resume_syncing(self) -> None:
        if self._unsynced is not None:
            self._unsynced.close()
            self._unsynced = None

    def _check_backward(self, current: LoaderIteration, step: StepPosition, in_no_sync: bool) -> None:
        setting, info, previous = self.setting, current.info, self._info
        if not self._prepared.optimizers:
            raise UsageError(f"With {setting}, the optimizer must wait for the end of a step. Pass it to prepare().")
        if in_no_sync:
            raise UsageError(f"With {setting}, the loader decides when gradients are sent. Remove no_sync.")
        if len(active_iterations) > 1:
            self._check_loaders_agree(info, step)
        round_start = step.first + step.round * self._strategy.data_group.size
        if info is not previous and step.round and (previous is None or previous.after != round_start):
            raise UsageError(
                f"With {setting}, every batch of a step needs its backward call before the next is fetched, and an "
                "earlier batch of this step had none. To leave a batch out, call backward(loss, weight=0)."
            )
        if info is previous and self._asked_to_step and current.loader.batch_source.sharder.batches_per_step != 1:
            self.usage.warnings.once(
                "backward after step",
                "backward was called after optimizer.step() for the same batch. If this loss depends on that "
                "optimizer's model, as in a GAN, the result depends on the number of ranks. Compute all gradients "
                "before the first step(), each for its own model only: backward(loss, inputs=list(its.parameters())).",
            )

    def _check_loaders_agree(self, info: BatchInfo, step: StepPosition) -> None:
        for other in self._stepping_iterations():
            theirs = cast(StepPosition, other.info.step)
            if (theirs.round, theirs.rounds, other.info.is_padding) != (step.round, step.rounds, info.is_padding):
                raise UsageError(
                    f"Two loaders are under way whose steps differ, so with {self.setting} it is not clear whose "
                    "batch this is. Prepare the one that is not trained on with "
                    "prepare_data_loader(..., evaluation_mode=True)."
                )

    def _drop_unfinished_step(self) -> None:
        cause = f"The loop left an optimizer step unfinished, which with {self.setting} must not spill into the next."
        fix = "Leave the loop only when accelerator.sync_gradients is true."
        if not self._strategy.keeps_gradients_local:
            raise UsageError(f"{cause} {fix}")
        self.usage.warnings.once("unfinished step", f"{cause} Its gradients are dropped. {fix}")
        for parameter in self._prepared.parameters(frozen_too=True):
            parameter.grad = None
