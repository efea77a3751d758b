"""Where the loop stands in its loaders, and putting it back there."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from paceline._internal.core.errors import UsageError
from paceline._internal.data.iteration import LoaderIteration, passes_of
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.loader_state import LoaderState
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.runtime import process

Record = dict[str, Any]


class ResumePoint(NamedTuple):
    """Where a run goes on.

    Attributes:
        epoch: The epoch to loop from.
        step: The optimizer steps that are done.
    """

    epoch: int = 0
    step: int = 0


class Positions:
    """Tells the loaders that are trained on from those that are evaluated on.

    Attributes:
        holds_fresh_batches: The loop has not yet used the batches that it has.
    """

    def __init__(self, loop: StepCoordinator, custom: list[Any]) -> None:
        self._loop, self._custom = loop, custom
        self._stepped_in: list[weakref.ref[LoaderIteration]] = []
        self.steps_without_loader = False
        self.holds_fresh_batches = False
        self._trained: weakref.WeakSet[LoaderState] = weakref.WeakSet()
        self._worked_since_step = False
        loop.after_step.append(self._note_step)
        loop.before_work.append(self._note_work)

    @property
    def is_mid_step(self) -> bool:
        """Also true where the script accumulates gradients by a count of its own."""
        parameters = (parameter for each in self._loop.prepared.optimizers for parameter in each.parameters())
        return self._loop.is_mid_step or (self._worked_since_step and any(p.grad is not None for p in parameters))

    def has_stepped_in(self, current: LoaderIteration) -> bool:
        """Whether this pass was under way at the latest optimizer step."""
        return weakref.ref(current) in self._stepped_in

    def capture(self) -> list[Record]:
        self._trained.update(each.loader.progress for each in passes_of(self._loop) if each.trained)
        return [self._record(loader) for loader in self._loop.prepared.loaders]

    def check(self, records: list[Record]) -> None:
        if any(record["trained"] for record in records[len(self._loop.prepared.loaders) :]):
            raise UsageError(
                "The checkpoint has a position in a training loader that is not prepared now, so samples would be "
                "repeated. Prepare the loaders, in the same order as before, and call resume() after that."
            )

    def restore(self, records: list[Record], position: bool) -> int:
        """Returns the epoch to loop from."""
        self._worked_since_step = False
        has_training = any(record["trained"] for record in records)
        epochs = []
        for loader, record in zip(self._loop.prepared.loaders, records, strict=False):
            # An evaluation that was under way starts again, because its results so far are gone.
            is_followed = record["trained"] or not has_training
            state = dict(record["state"])
            if is_followed and (position or _is_stateful(loader)):
                state = _in_batches_of(loader, state, record["batch_size"])
                if position and record["replays_epoch_end"]:
                    state |= {"epoch": state["epoch"] - 1, "is_spent": True}
                loader.load_state_dict(state)
            else:
                loader.load_state_dict(state, position=False)
            if record["trained"]:
                self._trained.add(loader.progress)
            if is_followed:
                epochs.append(state["epoch"])
        return int(epochs[0]) if epochs else 0

    def _note_step(self) -> None:
        iterations = passes_of(self._loop)
        if (references := list(map(weakref.ref, iterations))) != self._stepped_in:
            self._stepped_in = references
            self._trained.update(each.loader.progress for each in iterations)
        self.steps_without_loader = not iterations
        self._worked_since_step = False

    def _note_work(self) -> None:
        self._worked_since_step = True

    def _record(self, loader: PreparedLoader) -> Record:
        state = loader.state_dict()
        is_at_end = any(each.loader.progress is loader.progress and each.is_last for each in passes_of(self._loop))
        if state.pop("is_spent", False):
            state["epoch"], is_at_end = state["epoch"] + 1, True
        if self.holds_fresh_batches:
            state |= {"epoch": state["epoch"] - is_at_end, "consumed": 0, "step_start": 0, "snapshot": None}
            is_at_end = False
        elif state["consumed"] != state["step_start"]:
            # Under global_batch_size, a step that is under way starts again and gives the same result.
            state |= {"consumed": state["step_start"], "snapshot": None}
        return {
            "state": state,
            "batch_size": _batch_size(loader),
            "trained": loader.progress in self._trained,
            "replays_epoch_end": is_at_end and self._has_work_between_epochs(),
        }

    def _has_work_between_epochs(self) -> bool:
        """Whether code after the loop over the loader may change the run. If not, resuming spares it an empty loop."""
        prepared = self._loop.prepared
        evaluates = any(loader.progress not in self._trained for loader in prepared.loaders)
        has_slow_schedule = any(
            not each.step_with_optimizer
            or getattr(each, "last_epoch", 0) <= self._loop.steps * getattr(each, "advances_per_step", 1) / 2
            for each in prepared.schedulers
        )
        return bool(self._trained) and (evaluates or has_slow_schedule or bool(self._custom))


def _is_stateful(loader: PreparedLoader) -> bool:
    """Scripts that ask for a stateful loader count on `load_state` for the position."""
    return loader.batch_source.stateful


def _batch_size(loader: PreparedLoader) -> int | None:
    size = getattr(loader.base_dataloader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _in_batches_of(loader: PreparedLoader, state: dict[str, Any], saved_size: int | None) -> dict[str, Any]:
    """Positions count batches, so they move when the batch size has changed."""
    size = _batch_size(loader)
    if size is None or saved_size is None or size == saved_size or not state["consumed"]:
        return state
    batches, repeated = divmod(state["consumed"] * saved_size, size)
    if repeated:
        process.warn(
            f"The loader's batch size was {saved_size} and is {size} now, so {repeated} samples are seen again."
        )
    return state | {"consumed": batches, "step_start": batches, "snapshot": None, "random_before_read": None}
