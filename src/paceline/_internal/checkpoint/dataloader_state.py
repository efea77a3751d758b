"""Where the loop stands in its loaders, and putting it back there."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from paceline._internal.checkpoint import loop_position, resume_warnings
from paceline._internal.checkpoint.loop_position import LoopPosition, Record
from paceline._internal.checkpoint.replay import Opening, Replay
from paceline._internal.core.errors import UsageError
from paceline._internal.data import loader_state
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.origin import Origin
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.loop.epochs import Loop


class ResumePoint(NamedTuple):
    """Where a run goes on.

    Attributes:
        epoch: The epoch to loop from.
        step: The optimizer steps that are done.
    """

    epoch: int = 0
    step: int = 0


class SavedPosition(NamedTuple):
    """Where a checkpoint was saved.

    Attributes:
        epoch: The epoch that `resume` will give.
        step: The optimizer steps that are done.
        epochs_begun: How many epochs the saved run had begun. That is `epoch`, or one more in the middle of an epoch.
    """

    epoch: int = 0
    step: int = 0
    epochs_begun: int = 0


def saved_position(records: list[Record], step: int) -> SavedPosition:
    if records and "loop" in records[0]:
        position = records[0]["loop"]
        return SavedPosition(position["epoch"], step, position["epoch"] + ("finished" in position))
    record = next((each for each in records if each["trained"]), records[0] if records else None)
    if record is None:
        return SavedPosition(0, step, 0)
    epoch = int(record["state"]["epoch"]) - record["replays_epoch_end"]
    return SavedPosition(epoch, step, epoch + bool(record["replays_epoch_end"] or record["state"]["consumed"]))


class Positions(InternalCallback):
    """Tells the loaders that are trained on from those that are evaluated on.

    Attributes:
        steps_without_loader: No prepared loader was being iterated at the latest optimizer step.
    """

    _replay: Replay | None = None
    _opening: Opening | None = None
    _checks: resume_warnings.ResumeChecks | None = None
    _loaded: list[Record] | None = None  # Until the run has moved on from them.
    _at_loop_end: tuple[list[Any], torch.Tensor] | None = None  # The schedule, and torch's generator.

    def __init__(self, loop: StepCoordinator, custom: list[Any]) -> None:
        self._loop, self._custom = loop, custom
        self._batch_at_step: dict[weakref.ref[LoaderIteration], int] = {}
        self.steps_without_loader = False
        self._holds_fresh_batches = False
        self._on_last_batch: Sequence[loader_state.LoaderState] = ()
        self._has_backward_since_step = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batch_at_step": {}, "_replay": None, "_opening": None, "_checks": None}

    def allows_iteration(self, loader: Any, origin: Origin) -> bool:
        if self._at_loop_end is not None and loader.progress.is_trained:
            self._loop.epochs.works_between |= self._at_loop_end[0] != self._schedule()
        return self._replay is None or self._replay.iteration_requested(loader, origin)

    def before_iteration(self, loader: Any, origin: Origin) -> None:
        if (listener := self._replay or self._opening) is not None:
            listener.iteration_begins(loader, origin)
        if self._checks is not None and self._checks.finds_cycle(loader.number, origin):
            loader.progress.skip_spent_epoch()  # Without a batch, the cycle would end the training.

    def after_iteration(self, current: LoaderIteration) -> None:
        if (listener := self._replay or self._opening) is not None:
            listener.iteration_ends(current)
        if current.is_trained_on:
            self._at_loop_end = self._schedule(), torch.get_rng_state()
            if self._checks is not None:
                self._checks.iteration_ends(current)
        elif current.is_exhausted and current.loader.progress.is_trained and self._at_loop_end is not None:
            self._loop.epochs.works_between = True
        if self._checks is not None:
            self._checks.look_between_loops()

    def after_reset(self) -> None:
        self._replay = self._opening = self._checks = self._loaded = self._at_loop_end = None

    def on_before_backward(self, loss: torch.Tensor) -> None:
        self._has_backward_since_step, self._at_loop_end = True, None
        if self._loaded is not None:
            self._move_on()

    def after_optimizer_step(self) -> None:
        self._batch_at_step = {}
        for iteration in active_iterations.of(self._loop):
            self._batch_at_step[weakref.ref(iteration)] = iteration.batches
            iteration.loader.progress.is_trained = True
        self.steps_without_loader = not self._batch_at_step
        self._has_backward_since_step = False
        if self._loaded is not None:
            self._move_on()
        if self._checks is not None:
            self._checks.after_step(self._loop.batch_use.has_stray_step)
            self._checks = None if self._checks.is_done else self._checks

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
        """A record for each prepared loader. The first also holds what concerns them all."""
        loop, loaders = self._loop, self._loop.prepared.loaders
        if self._replay is not None and self._loaded is not None and not self._replay.is_past_save:
            return self._loaded
        for iteration in active_iterations.of(loop):
            iteration.loader.progress.is_trained |= iteration.trained
        progresses, position = [each.progress for each in loaders], None
        trained = {member for each in loop.epochs.loops for member in (each.loader, *each.members)}
        if trained and trained.union(end.loader for end in loop.epochs.previous or ()).issubset(progresses):
            for progress in trained:
                progress.is_trained = True
            position = LoopPosition(loop.epochs, self._on_last_batch, self._has_work_between_epochs())
        records = [self._record(loader, position) for loader in loaders]
        if position is not None:
            suspects = (each for each in progresses if each.is_trained and position.may_be_cycled(each))
            records[0]["loop"] = position.record(progresses) | {
                "cycle_suspects": [progresses.index(each) for each in suspects],
                "follows_work": self._has_work_since_loop_end(),
            }
        elif records and self._loaded and "loop" in self._loaded[0] and "finished" not in self._loaded[0]["loop"]:
            records[0]["loop"] = self._loaded[0]["loop"] | {"seed_after": None}
        if records:
            records[0]["has_stray_step"] = loop.batch_use.has_stray_step
        return records

    def check(self, records: list[Record]) -> None:
        count = len(self._loop.prepared.loaders)
        if any(record["trained"] for record in records[count:]):
            raise UsageError(
                "The checkpoint has a position in a training loader that is not prepared now, so samples would be "
                f"repeated. The saved run had prepared {len(records)} loaders, and this one has {count}. Prepare them "
                "in the same order as before, and call resume() after that. If the script prepares a loader in each "
                "epoch, accelerator.saved_position().epochs_begun says beforehand how many epochs had theirs."
            )

    def restore(self, records: list[Record], position: bool) -> int:
        """Returns the epoch to loop from."""
        loop, loaders = self._loop, self._loop.prepared.loaders
        self._has_backward_since_step = False
        self.after_reset()
        loop.forget_loops()
        if not (records and loaders):
            return 0
        saved, is_stray = records[0].get("loop"), records[0].get("has_stray_step", False)
        is_cut_alike = all(_is_cut_alike(*pair) for pair in zip(loaders, records, strict=False))
        has_training = any(record["trained"] for record in records)
        loaded = []
        for index, (loader, record) in enumerate(zip(loaders, records, strict=False)):
            # An evaluation that was under way starts again, because its results so far are gone.
            is_followed = record["trained"] or not has_training
            # Scripts that ask for a stateful loader count on `load_state` for the position.
            has_position = is_followed and (position or loader.batch_source.stateful)
            state = self._state_to_continue(index, record, position) if has_position else record["state"]
            if position and saved and index in saved.get("open", {}).get("loaders", ()) and not state.get("is_spent"):
                stop = saved["open"]["end"] if index == saved["open"]["loader"] and is_cut_alike else None
                state = loader_state.in_training_loop(state, stop if (stop or 0) > state["consumed"] else None)
            loader.load_state_dict(state, position=has_position)
            loader.progress.is_trained |= record["trained"]
            loader.progress.is_epoch_given = False
            loaded.append(record | {"state": state, "has_position": has_position})
        loop.batch_use.has_stray_step, self._loaded = is_stray, records
        epoch = saved_position(records, 0).epoch
        if saved:
            loop_position.restore(loop.epochs, saved, [each.progress for each in loaders], is_cut_alike)
        spent = next((each.progress for each in loaders if (each.progress.pending or {}).get("is_spent")), None)
        loop.epochs.epoch = epoch + (not position and any(record["replays_epoch_end"] for record in records))
        if position and saved:
            self._checks = resume_warnings.ResumeChecks(saved, loop.epochs, is_stray)
            self._replay = Replay(loop, saved, loaded) if "finished" in saved else None
            self._opening = Opening(loop, saved) if saved.get("knows_opening") else None
        elif position and is_stray:
            resume_warnings.warn(resume_warnings.STRAY)
        if spent is not None and not saved:
            loop.epochs.loops = [Loop(spent)]
        return epoch

    def end_skipped_loop(self) -> None:
        """Once the generators are loaded, seed them as the end of the saved loop would have, if it is not replayed."""
        seed = self._loaded[0].get("loop", {}).get("seed_after") if self._loaded else None
        if seed is not None and self._loop.global_batch_size.value is not None:
            self._loop.prepared.loaders[0].seed_after_loop(seed)

    def _state_to_continue(self, index: int, record: Record, position: bool) -> loader_state.Saved:
        loader, state = self._loop.prepared.loaders[index], record["state"]
        if state["consumed"]:
            is_global = self._loop.global_batch_size.value is not None
            resume_warnings.warn_of_loader(index, record, _length(loader), _batch_size(loader), is_global)
        state = loader_state.with_batch_size(state, record["batch_size"], _batch_size(loader))
        if position and record["replays_epoch_end"]:
            return loader_state.at_end_of_previous_epoch(state, record.get("seed_after"))
        return state

    def _move_on(self) -> None:
        replay, self._replay, self._opening, self._loaded = self._replay, None, None, None
        if replay is not None:
            replay.end()

    def _record(self, loader: PreparedLoader, position: LoopPosition | None) -> Record:
        progress, current = loader.progress, active_iterations.over(loader)
        is_at_end = progress in self._on_last_batch if current is None else current.is_last
        is_left = position is not None and progress.unfinished is not None and position.is_left(progress.unfinished)
        saved = progress.state_dict(loader.batch_source.sharder.num_processes, is_left)
        state, is_at_end = loader_state.for_checkpoint(saved, is_at_end, self._holds_fresh_batches)
        if position is None:
            replays_end = is_at_end and self._has_work_between_epochs()
        else:
            replays_end = position.replays_end(progress)
        return {
            "state": state,
            "batch_size": _batch_size(loader),
            "length": _length(loader),
            "trained": progress.is_trained,
            "replays_epoch_end": replays_end,
            "seed_after": position and position.seed_after,
            "order_at_save": progress.order.state_dict(),
        }

    def _schedule(self) -> list[Any]:
        """Rates that are tensors are left out, since reading them would wait for the device."""
        prepared = self._loop.prepared
        rates = (group.get("lr") for each in prepared.optimizers for group in each.param_groups)
        counts = [getattr(each, "last_epoch", None) for each in prepared.schedulers]
        return counts + [rate for rate in rates if not isinstance(rate, torch.Tensor)]

    def _has_work_since_loop_end(self) -> bool:
        if self._at_loop_end is None:
            return False
        schedule, generator = self._at_loop_end
        return schedule != self._schedule() or not torch.equal(generator, torch.get_rng_state())

    def _has_work_between_epochs(self) -> bool:
        """Whether code after the loop over the loader may change the run. If not, resuming spares it an empty loop."""
        prepared = self._loop.prepared
        are_trained = [loader.progress.is_trained for loader in prepared.loaders]
        has_slow_schedule = any(
            not each.step_with_optimizer
            or getattr(each, "last_epoch", 0) <= self._loop.steps * getattr(each, "advances_per_step", 1) / 2
            for each in prepared.schedulers
        )
        has_slow_schedule |= self._loop.epochs.works_between
        has_own_state = bool(self._custom or self._loop.callbacks.with_state())
        return any(are_trained) and (not all(are_trained) or has_slow_schedule or has_own_state)


def _batch_size(loader: PreparedLoader) -> int | None:
    size = getattr(loader.base_dataloader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def _length(loader: PreparedLoader) -> int | None:
    try:
        return loader.total_dataset_length
    except (TypeError, NotImplementedError):  # A stream need not have one.
        return None


def _is_cut_alike(loader: PreparedLoader, record: Record) -> bool:
    saved = record["batch_size"], record["state"]["processes"]
    return saved == (_batch_size(loader), loader.batch_source.sharder.num_processes)
