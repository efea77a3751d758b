"""Bringing a resumed script back to the batch at which it was saved."""

from __future__ import annotations

import copy
from typing import Any

import torch

from paceline._internal.checkpoint import resume_warnings
from paceline._internal.checkpoint.loop_position import Record
from paceline._internal.data.iteration import LoaderIteration, LoaderListener, active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.loader_state import LoaderState
from paceline._internal.data.origin import Origin
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.loop.epochs import Loop
from paceline._internal.runtime import rng


class Replay(LoaderListener):
    """Lasts from a `resume` in the middle of an epoch to the first backward pass.

    The script starts that epoch again. The loops that it had finished get no batch, and what it does on the way to the
    loop that was open is undone when it arrives there.

    Args:
        position: What `LoopPosition.record` gave.
        records: What is loaded into each prepared loader.
    """

    def __init__(self, loop: StepCoordinator, position: Record, records: list[Record]) -> None:
        self._loop, self._position = loop, position
        self._loaders = {each.progress: each for each in loop.prepared.loaders}
        self._order = list(self._loaders)
        self._records = dict(zip(self._order, records, strict=False))
        self._finished = [(each, Loop(self._order[each["loader"]], each["end"])) for each in position["finished"]]
        loop.epochs.loops = [each for _, each in self._finished]
        self._open = [self._order[index] for index in position.get("open", {}).get("loaders", ())]
        self._is_at_end = any(self._records[each]["state"].get("is_spent") for each in self._open)
        self._requests: dict[LoaderState, Origin] = {}
        self._asked: set[LoaderState] = set()
        self._disturbed: set[LoaderState] = set()
        self._random: rng.RandomState | None = None
        self._schedule: _Schedule | None = None
        self._untrained: PreparedLoader | None = None
        self.has_arrived = False

    @property
    def is_past_save(self) -> bool:
        """Whether the script may have run code that the saved run had not."""
        return self.has_arrived and (self._is_at_end or not self._open)

    def iteration_requested(self, loader: Any, origin: Origin) -> bool:
        progress = loader.progress
        self._note_start()
        self._notice_empty_slice()
        if self.has_arrived:
            if origin.is_in_progress_bar and self._was_passed_over(progress):
                self._requests[progress] = origin
            self._leave_if_unused(progress)
        elif self._is_aside(origin):
            return True
        elif self._finished and self._finished[0][1].loader is progress and not self._is_open_loop(origin):
            self._pass_finished_loop(progress, origin)
            return False
        elif not self._finished and not self._open:
            self._arrive()
        if progress in self._open and not self.has_arrived and not self._finished:
            self._requests[progress] = origin
        if self.has_arrived or progress in self._requests:
            self._asked.add(progress)
        return True

    def iteration_begins(self, loader: Any, origin: Origin) -> None:
        progress = loader.progress
        self._note_start()
        if self.has_arrived:
            if progress in self._open and not self._is_at_end and self._is_new_peek(progress.unfinished, origin):
                self._disturbed.add(progress)
                self._arrive(progress)
        elif self._is_aside(origin):
            self._disturbed.add(progress)
            progress.pending = None
        elif progress in self._open and (self._is_open_loop(origin) or not self._is_in_finished_loop(progress)):
            self._arrive(progress)
        else:
            self._disturbed.add(progress)

    def iteration_ends(self, current: LoaderIteration) -> None:
        if current.is_continued and current.is_exhausted and current.batches > 1 and not current.uses:
            self._untrained = self._loaders.get(current.loader.progress)

    def end(self) -> None:
        self._notice_empty_slice()
        for progress, origin in list(self._requests.items()):
            if origin.is_dropped:
                self._leave_if_unused(progress)
        if not self.has_arrived and self._open:
            resume_warnings.warn(resume_warnings.NOT_ARRIVED)
        elif self._untrained is not None and active_iterations.over(self._untrained) is not None:
            resume_warnings.warn(resume_warnings.POSITION_TAKEN)

    def _notice_empty_slice(self) -> None:
        """A script that knows its loop is done, as in `islice(loader, 0)`, drops the iterator without asking it."""
        requests = self._requests.values()
        if requests and not self.has_arrived and all(each.is_dropped and each.begun is None for each in requests):
            self._is_at_end, self._random, self._schedule = True, None, None  # The code after the loop has run.
            self._arrive()
            for progress in list(self._requests):
                self._leave_if_unused(progress)

    def _was_passed_over(self, progress: LoaderState) -> bool:
        """Whether the saved loop has ended without `iter` on this loader, which a progress bar calls late."""
        spent = [each for each in self._open if self._records[each]["state"].get("is_spent")]
        is_waiting = progress in self._open and progress not in spent and progress not in self._asked
        return is_waiting and any(each.pending is None for each in spent)

    def _is_aside(self, origin: Origin) -> bool:
        """The saved run only peeked or evaluated at this line."""
        return origin.was_untrained(self._position["names"])

    def _is_new_peek(self, earlier: LoaderIteration | None, following: Origin) -> bool:
        """One that the saved run did not make, so that it has taken the position."""
        if earlier is None or earlier.batches > 1:
            return False
        return earlier.origin.name not in (following.name, *self._position["names"])

    def _is_open_loop(self, origin: Origin) -> bool:
        """Tells when a script has passed over the finished loops by itself."""
        name = self._position.get("open", {}).get("name")
        return origin.name == name and all(saved["name"] not in (name, None) for saved, _ in self._finished)

    def _is_in_finished_loop(self, progress: LoaderState) -> bool:
        index = self._order.index(progress)
        return any(index in (saved["loader"], *saved["loaders"]) for saved, _ in self._finished)

    def _note_start(self) -> None:
        if self._random is None:
            self._random = rng.capture(self._loop.strategy.process.device)
            self._schedule = _Schedule(self._loop) if self._finished else None

    def _pass_finished_loop(self, progress: LoaderState, origin: Origin) -> None:
        self._finished.pop(0)[1].site = origin.site
        self._disturbed.add(progress)
        progress.is_epoch_given = False
        # After a save between two loops, the code between them is either done or still to run.
        if not self._finished and not self._open and not self._position["follows_work"]:
            self._arrive()

    def _arrive(self, begins: LoaderState | None = None) -> None:
        if self._open and not self.has_arrived:
            awaited = Loop(self._order[self._position["open"]["loader"]])
            awaited.is_awaited = True
            self._loop.epochs.loops.append(awaited)
        self.has_arrived, self._finished = True, []
        for progress in self._disturbed & self._records.keys():
            loader: PreparedLoader = self._loaders[progress]
            if progress is begins or active_iterations.over(loader) is None:
                record = self._records[progress]
                loader.load_state_dict(record["state"], position=record["has_position"])
        if self._disturbed and self._random is not None:
            rng.restore(self._random, self._loop.strategy.process.device)
        if self._schedule is not None:
            self._schedule.restore()
        self._disturbed.clear()

    def _leave_if_unused(self, progress: LoaderState) -> None:
        """A `zip` whose first loader is at its end never asks the second for a batch."""
        origin = self._requests.pop(progress, None)
        if origin is not None and origin.begun is None and self._is_at_end:
            record = self._records[progress]
            progress.order.load_state_dict(record["order_at_save"])
            if progress.next_epoch() == record["state"]["epoch"]:
                progress.set_epoch(record["state"]["epoch"] + 1)


class Opening(LoaderListener):
    """Lasts from a `resume` between two epochs to the first backward pass.

    The saved state holds the effect of a peek or an evaluation before the first epoch already, so its repeat is undone.
    """

    def __init__(self, loop: StepCoordinator, position: Record) -> None:
        self._device, self._position = loop.strategy.process.device, position
        self._before: tuple[Origin, Any, Record, rng.RandomState] | None = None

    def iteration_begins(self, loader: Any, origin: Origin) -> None:
        names, self._before = self._position["names"], None
        if origin.was_untrained(names) and origin.longest_name_in(names) in self._position["opening"]:
            self._before = origin, loader, loader.state_dict(), rng.capture(self._device)

    def iteration_ends(self, current: LoaderIteration) -> None:
        if self._before is not None and self._before[0] is current.origin:
            _, loader, state, generators = self._before
            loader.load_state_dict(state)
            rng.restore(generators, self._device)


class _Schedule:
    """The schedulers and learning rates, which the code between two loops may advance a second time."""

    def __init__(self, loop: StepCoordinator) -> None:
        self._states = [(each, copy.deepcopy(each.state_dict())) for each in loop.prepared.schedulers]
        groups = (group for each in loop.prepared.optimizers for group in each.param_groups if "lr" in group)
        self._rates = [(group, copy.deepcopy(group["lr"])) for group in groups]

    def restore(self) -> None:
        for scheduler, state in self._states:
            scheduler.load_state_dict(copy.deepcopy(state))
        for group, rate in self._rates:
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
