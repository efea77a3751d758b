"""The rules of a step under `global_batch_size`, where the loader says what each batch is for."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack, nullcontext

from paceline._internal.core.errors import UsageError
from paceline._internal.core.settings import Resolved
from paceline._internal.data.batch_info import BatchInfo, StepPosition
from paceline._internal.data.iteration import LoaderIteration, open_passes
from paceline._internal.loop.accumulation import LoaderDrivenAccumulation
from paceline._internal.loop.prepared import Prepared
from paceline._internal.loop.usage_warnings import UsageWarnings
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.runtime import rng
from paceline._internal.strategies.base import Strategy


class GlobalBatchSteps:
    def __init__(
        self,
        setting: Resolved[int | None],
        accumulation: LoaderDrivenAccumulation,
        strategy: Strategy,
        prepared: Prepared,
        usage: UsageWarnings,
    ) -> None:
        self._setting = setting
        self._accumulation = accumulation
        self._strategy = strategy
        self._prepared = prepared
        self._usage = usage
        self._unsynced: ExitStack | None = None
        self._info: BatchInfo | None = None  # Of the latest backward.
        self._asked_to_step: list[AcceleratedOptimizer] = []  # Since that backward.

    def batch_begins(self) -> None:
        """The batch decides whether gradients are sent, since it may be fetched inside an `accumulate` block."""
        self._resume_syncing()
        if not (self._accumulation.sync_gradients or self._accumulation.plugin.sync_each_batch):
            self._unsynced = ExitStack()
            for model in self._prepared.models:
                self._unsynced.enter_context(self._strategy.no_sync(model))

    def batch_ends(self, current: LoaderIteration) -> None:
        self._resume_syncing()
        if current.is_last and current.info.step is not None and not current.trained:
            sharder = current.loader.batch_source.sharder
            if current.batches > 1 and 2 * current.info.after <= current.batches * sharder.num_processes:
                self._usage.warnings.once(
                    "idle evaluation",
                    f"With {self._setting}, half or more of this loader's batches were fillers. If it is only for "
                    "evaluation, prepare_data_loader(loader, evaluation_mode=True) keeps every process busy.",
                )

    def admit_backward(self, current: LoaderIteration | None, in_no_sync: bool) -> tuple[StepPosition, bool]:
        """The batch's place in its step, and whether this is the step's first backward."""
        setting = self._setting
        if current is not None and current.loader.training_error is not None:
            raise current.loader.training_error
        if current is None or current.info.step is None:
            raise UsageError(f"With {setting}, backward must be called inside a loop over a prepared loader.")
        if not self._prepared.optimizers:
            raise UsageError(f"With {setting}, the optimizer must wait for the end of a step. Pass it to prepare().")
        if in_no_sync:
            raise UsageError(f"With {setting}, the loader decides when gradients are sent. Remove no_sync.")
        info, step, previous = current.info, current.info.step, self._info
        if len(open_passes) > 1:
            self._check_loaders_agree(info, step)
        round_start = step.first + step.round * self._strategy.data_group.size
        if info is not previous and step.round and (previous is None or previous.after != round_start):
            raise UsageError(
                f"With {setting}, every batch of a step needs its backward call before the next is fetched, and an "
                "earlier batch of this step had none. To leave a batch out, call backward(loss, weight=0)."
            )
        if info is previous and self._asked_to_step and current.loader.batch_source.sharder.batches_per_step != 1:
            self._usage.warnings.once(
                "backward after step",
                "backward was called after optimizer.step() for the same batch. If this loss depends on that "
                "optimizer's model, as in a GAN, the result depends on the number of processes. Compute all gradients "
                "before the first step(), each for its own model only: backward(loss, inputs=list(its.parameters())).",
            )
        self._info = info
        self._asked_to_step.clear()
        return step, info is not previous and not step.round

    def drop_unfinished_step(self) -> None:
        cause = f"The loop left an optimizer step unfinished, which with {self._setting} must not spill into the next."
        fix = "Leave the loop only when accelerator.sync_gradients is true."
        if not self._strategy.keeps_gradients_local:
            raise UsageError(f"{cause} {fix}")
        self._usage.warnings.once("unfinished step", f"{cause} Its gradients are dropped. {fix}")
        for parameter in self._prepared.parameters():
            parameter.grad = None

    def note_step_call(self, optimizer: AcceleratedOptimizer) -> None:
        self._usage.check_learning_rate_is_steady(optimizer)
        if optimizer not in self._asked_to_step:
            self._asked_to_step.append(optimizer)

    def allows_zero_grad(self, optimizer: AcceleratedOptimizer) -> bool:
        """Wherever the call stands in the loop, it acts before or after a step's gradients, and never among them."""
        current = self._accumulation.training_iteration()
        if current is None or current.info.step is None:
            return True
        step = current.info.step
        if optimizer in self._asked_to_step and self._info is current.info:
            return step.is_ending
        # After another optimizer's turn, this one's backward is still to come.
        is_before_backward = self._info is not current.info or bool(self._asked_to_step)
        return step.round == 0 if is_before_backward else step.is_ending

    def same_randomness_everywhere(self, optimizer: AcceleratedOptimizer) -> AbstractContextManager[None]:
        """Processes are seeded by their batches, so an optimizer that draws noise would drive the replicas apart."""
        is_torchs = type(optimizer.optimizer).__module__.startswith("torch.")
        current = None if is_torchs else self._accumulation.training_iteration()
        if current is None or current.seed is None:
            return nullcontext()
        seed = rng.derive_seed(current.seed, "step", current.info.after)
        return rng.seeded(seed, self._strategy.process.device)

    def _resume_syncing(self) -> None:
        if self._unsynced is not None:
            self._unsynced.close()
            self._unsynced = None

    def _check_loaders_agree(self, info: BatchInfo, step: StepPosition) -> None:
        for other in self._accumulation.stepping_iterations():
            theirs = other.info.step
            assert theirs is not None
            if (theirs.round, theirs.rounds, other.info.is_padding) != (step.round, step.rounds, info.is_padding):
                raise UsageError(
                    f"Two loaders are under way whose steps differ, so with {self._setting} it is not clear whose "
                    "batch this is. Prepare the one that is not trained on with "
                    "prepare_data_loader(..., evaluation_mode=True)."
                )
