"""`checkpoint_every`: saving between steps, and saving before a signal ends the job."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from paceline._internal.checkpoint.evaluation_stop import EvaluationStop
from paceline._internal.checkpoint.schedule import SaveSchedule
from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.core.callback import StepEvent
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.data.origin import Origin
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group, PendingAny
from paceline._internal.runtime.signals import StopSignal

# EX_TEMPFAIL of sysexits.h: the job is not done, and should be started again.
EXIT_CODE = 75
_WAIT_AT_THE_END = timedelta(seconds=5)
_MOST_STEPS_IN_BATCH = 16  # Beyond that the inner loop is a long one, and a signal must not wait for its end.


class PeriodicCheckpoint(InternalCallback):
    """Acts once after each optimizer step, at a point that all ranks reach.

    It keeps a step count of its own, which is equal on all ranks, so they need not tell each other that a save is due.
    Their clocks differ, so a save by the clock is voted on together with the signals.

    Args:
        save: Starts a save in the background.
        save_last: Saves, waits, and gives the folder.
    """

    def __init__(
        self, run: TrainingState, every: int | str, save: Callable[[], Any], save_last: Callable[[], str]
    ) -> None:
        self._run, self._every, self._save, self._save_last = run, every, save, save_last
        self._warnings = process.Warnings()
        self._steps = self._steps_unchecked = 0
        self._is_due = False
        self._signal, self._vote, self._evaluation = StopSignal(), SignalVote(), EvaluationStop(run)
        self._schedule.restart_clock()
        self._subscribe()

    @functools.cached_property
    def _schedule(self) -> SaveSchedule:
        return SaveSchedule(self._every)

    def forget_steps(self) -> None:
        """All ranks have jumped to another step."""
        self._steps, self._steps_unchecked, self._is_due = self._run.loop.steps, 0, False
        self._evaluation = EvaluationStop(self._run)
        self._schedule.restart_clock()

    after_reset = forget_steps

    def on_step_end(self, step: StepEvent) -> None:
        if not self._signal.is_subscribed:
            self._subscribe()  # Training goes on after end_training.
        self._evaluation.note_step()
        if self._run.loop.is_joined:
            self._warnings.once(
                "joined",
                "Inside join_uneven_inputs the ranks take different steps, so checkpoint_every does not save "
                "there. Call save_state after the block, or use global_batch_size instead of it.",
            )
            return
        self._steps += 1
        self._steps_unchecked += 1
        self._is_due |= self._schedule.is_due(self._steps)

    def between_batches(self, current: LoaderIteration) -> None:
        loop, positions = self._run.loop, self._run.positions
        if loop.is_joined or loop.policy.is_mid_step:
            return
        if not (current.trained or current.loader.progress.is_trained):
            if self._evaluation.all_ranks_stop(current, self._steps, self._signal.was_received):
                with self._evaluation.rewound(current):
                    self._stop()
        elif positions.has_stepped_in(current):
            if current.is_last:
                self._evaluation.note_epoch_end(current)
            is_too_soon = self._steps_unchecked < _MOST_STEPS_IN_BATCH and loop.epochs.is_inside_batch(current)
            if self._steps_unchecked and not is_too_soon:
                self._act()

    def before_iteration(self, loader: Any, origin: Origin) -> None:
        """A script that makes a new iterator for every step never asks one for its next batch."""
        loop, positions, latest = self._run.loop, self._run.positions, loader.progress.unfinished
        if not self._steps_unchecked or latest is None or not latest.is_closed:
            return
        is_sampled = latest.is_sampled and positions.steps_without_loader
        is_single = latest.uses == 1 and positions.has_stepped_in(latest) and not active_iterations.of(loop)
        is_step_over = loop.all_have_stepped and not loop.is_joined and not positions.is_mid_step
        if (is_sampled or is_single) and origin.site == latest.origin.site and is_step_over:
            loader.progress.is_epoch_given = loader.progress.begin_epoch()
            self._act()

    def after_iteration(self, current: LoaderIteration) -> None:
        if not current.is_exhausted and self._run.positions.has_stepped_in(current):
            self._evaluation.note_epoch_end(current)

    def before_work(self) -> None:
        """Without a loader, the start of the next batch's work is the first sign that a step is over."""
        loop, positions = self._run.loop, self._run.positions
        if not self._steps_unchecked or not positions.steps_without_loader or loop.policy.is_mid_step:
            return
        patience = self._schedule.steps or _MOST_STEPS_IN_BATCH
        if not loop.is_joined and (loop.all_have_stepped or self._steps_unchecked >= patience):
            loop.end_step()
            with positions.as_if(holds_fresh_batches=True):
                self._act()

    def on_teardown(self) -> None:
        self._signal.unsubscribe()
        self._evaluation.withdraw_request()
        self._vote.wait()

    def _subscribe(self) -> None:
        if not self._signal.subscribe():
            self._warnings.once("thread", "Only the main thread gets signals, so SIGTERM will not lead to a save.")

    def _act(self) -> None:
        world, is_due = self._run.world, self._is_due
        self._steps_unchecked, self._is_due = 0, False
        # A save makes the ranks wait for each other anyway.
        if (self._has_news() if world.size == 1 else self._vote.result()) or is_due:
            if world.any(self._signal.was_received):
                self._stop()
            if is_due or world.any(self._schedule.is_time()):
                self._save()
                self._schedule.restart_clock()
        if world.size > 1:
            self._vote.start(world, self._has_news())

    def _has_news(self) -> bool:
        return self._signal.was_received or self._schedule.is_time()

    def _stop(self) -> None:
        self._vote.result()
        folder = self._save_last()
        self._signal.was_received = False
        self._evaluation.withdraw_request()
        if self._run.world.rank == 0:
            print(f"Stopping on a signal. Step {self._run.loop.steps} is saved in {folder}.", file=sys.stderr)
        raise SystemExit(EXIT_CODE)


class SignalVote:
    """Asks after one step whether any rank wants a save, and reads the answer after the next, so no step waits."""

    def __init__(self) -> None:
        self._pending: PendingAny | None = None
        self._pid: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SignalVote, ()

    def start(self, world: Group, was_signalled: bool) -> None:
        if self._pid is None:
            self._pid = os.getpid()
            atexit.register(self.wait)  # It runs before the earlier hook that destroys the process group.
        self._pending = world.start_any(was_signalled)

    def result(self) -> bool:
        pending, self._pending = self._pending, None
        return pending is not None and pending.result()

    def wait(self) -> None:
        """Leave nothing in flight. The answer is kept, since other ranks may not make this call."""
        if self._pending is not None and self._pending.work is not None and self._pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # Another rank has failed, which is reported elsewhere.
                self._pending.work.wait(_WAIT_AT_THE_END)


_SignalVote = SignalVote  # Pickles hold this name.
