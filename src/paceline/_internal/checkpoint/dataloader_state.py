"""Where the loop stands in its loaders, and putting it back there."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from paceline._internal.core.errors import UsageError
from paceline._internal.data import loader_state
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.coordinator import StepCoordinator

Record = dict[str, Any]


class ResumePoint(NamedTuple):
    """Where a run goes on.

    Attributes:
        epoch: The epoch to loop from.
        step: The optimizer steps that are done.
    """

    epoch: int = 0
    step: int = 0


class Positions(InternalCallback):
    """Tells the loaders that are trained on from those that are evaluated on.

    Attributes:
        steps_without_loader: No prepared loader was being iterated at the latest optimizer step.
    """

    def __init__(self, loop: StepCoordinator, custom: list[Any]) -> None:
        self._loop, self._custom = loop, custom
        self._batch_at_step: dict[weakref.ref[LoaderIteration], int] = {}
        self.steps_without_loader = False
        self._holds_fresh_batches = False
        self._on_last_batch: Sequence[loader_state.LoaderState] = ()
        self._has_backward_since_step = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batch_at_step": {}}

    def on_before_backward(self, loss: torch.Tensor) -> None:
        self._has_backward_since_step = True

    def after_optimizer_step(self) -> None:
        self._batch_at_step = {}
        for iteration in active_iterations.of(self._loop):
            self._batch_at_step[weakref.ref(iteration)] = iteration.batches
            iteration.loader.progress.is_trained = True
        self.steps_without_loader = not self._batch_at_step
        self._has_backward_since_step = False

    @property
    def is_mid_step(self) -> bool:
        """Also true where the script accumulates gradients by a count of its own."""
        gradients = (parameter.grad for each in self._loop.prepared.optimizers for parameter in each.parameters())
        return self._loop.policy.is_mid_step or (
            self._has_backward_since_step and any(each is not None for each in gradients)
        )

    @property
    def holds_unused_training_batch(self) -> bool:
        """Whether the loop has fetched a training batch since the latest optimizer step."""
        training = (each for each in active_iterations.of(self._loop) if each.loader.progress.is_trained)
        return any(self._batch_at_step.get(weakref.ref(each)) != each.batches for each in training)

    def has_stepped_in(self, current: LoaderIteration) -> bool:
        """Whether this iteration was under way at the latest optimizer step."""
        return weakref.ref(current) in self._batch_at_step

    @contextmanager
    def as_if(
        self, holds_fresh_batches: bool, on_last_batch: Sequence[loader_state.LoaderState] = ()
    ) -> Iterator[None]:
        """Change what a save inside the block records.

        Args:
            holds_fresh_batches: The iterations that are under way start again.
            on_last_batch: Loaders that have ended, but whose epoch is not over until the code after the loop has run.
        """
        self._holds_fresh_batches, self._on_last_batch = holds_fresh_batches, on_last_batch
        try:
            yield
        finally:
            self._holds_fresh_batches, self._on_last_batch = False, ()

    def capture(self) -> list[Record]:
        for iteration in active_iterations.of(self._loop):
            iteration.loader.progress.is_trained |= iteration.trained
        return [self._record(loader) for loader in self._loop.prepared.loaders]

    def check(self, records: list[Record]) -> None:
        if any(record["trained"] for record in records[len(self._loop.prepared.loaders) :]):
            raise UsageError(
                "The checkpoint has a position in a training loader that is not prepared now, so samples would be "
                "repeated. Prepare the loaders, in the same order as before, and call resume() after that."
            )

    def restore(self, records: list[Record], position: bool) -> int:
        """Returns the epoch to loop from."""
        self._has_backward_since_step = False
        has_training = any(record["trained"] for record in records)
        epochs = []
        for loader, record in zip(self._loop.prepared.loaders, records, strict=False):
            # An evaluation that was under way starts again, because its results so far are gone.
            is_followed = record["trained"] or not has_training
            # Scripts that ask for a stateful loader count on `load_state` for the position.
            is_continued = is_followed and (position or loader.batch_source.stateful)
            state = record["state"]
            if is_continued:
                state = loader_state.with_batch_size(state, record["batch_size"], _batch_size(loader))
                if position and record["replays_epoch_end"]:
                    state = loader_state.at_end_of_previous_epoch(state)
            loader.load_state_dict(state, position=is_continued)
            loader.progress.is_trained |= record["trained"]
            if is_followed:
                epochs.append(state["epoch"])
        return int(epochs[0]) if epochs else 0

    def _record(self, loader: PreparedLoader) -> Record:
        current = active_iterations.over(loader)
        is_at_end = loader.progress in self._on_last_batch if current is None else current.is_last
        state, is_at_end = loader_state.for_checkpoint(loader.state_dict(), is_at_end, self._holds_fresh_batches)
        return {
            "state": state,
            "batch_size": _batch_size(loader),
            "trained": loader.progress.is_trained,
            "replays_epoch_end": is_at_end and self._has_work_between_epochs(),
        }

    def _has_work_between_epochs(self) -> bool:
        """Whether code after the loop over the loader may change the run. If not, resuming spares it an empty loop."""
        prepared = self._loop.prepared
        are_trained = [loader.progress.is_trained for loader in prepared.loaders]
        has_slow_schedule = any(
            not each.step_with_optimizer
            or getattr(each, "last_epoch", 0) <= self._loop.steps * getattr(each, "advances_per_step", 1) / 2
            for each in prepared.schedulers
        )
        has_own_state = bool(self._custom or self._loop.callbacks.with_state())
        return any(are_trained) and (not all(are_trained) or has_slow_schedule or has_own_state)


def _batch_size(loader: PreparedLoader) -> int | None:
    size = getattr(loader.base_dataloader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None
