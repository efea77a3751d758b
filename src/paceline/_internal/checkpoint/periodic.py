"""`checkpoint_every`: saving between steps, and saving before a signal ends the job."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.runtime import process

# EX_TEMPFAIL of sysexits.h: the job is not done, and starting it again is the cure.
EXIT_CODE = 75
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class PeriodicCheckpoint:
    """Acts once after each optimizer step, at a point that all processes reach.

    Args:
        save: Starts a save in the background.
        save_last: Saves, waits, and gives the folder.
    """

    def __init__(self, run: TrainingState, every: int, save: Callable[[], Any], save_last: Callable[[], str]) -> None:
        self._run, self._every, self._save, self._save_last = run, every, save, save_last
        self._warnings = process.Warnings()
        self._steps_unchecked = 0
        self._latest_step = 0
        self._is_due = self._is_signalled = False
        self._owner = os.getpid()
        self._earlier_handlers: dict[int, Any] = {}
        run.loop.after_step.append(self._note_step)
        run.loop.between_batches.append(self._between_batches)
        run.loop.before_work.insert(0, self._before_work)
        self._listen()

    def forget_steps(self) -> None:
        """The run has jumped to a checkpoint."""
        self._steps_unchecked, self._latest_step, self._is_due = 0, self._run.loop.steps, False

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._earlier_handlers:
                number, earlier = self._earlier_handlers.popitem()
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._earlier_handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        else:
            self._warnings.once("thread", "Only the main thread gets signals, so SIGTERM will not lead to a save.")

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._owner:
            self._is_signalled = True
        elif number == signal.SIGTERM:  # A forked child, which its parent must still be able to end.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def _note_step(self) -> None:
        steps = self._run.loop.steps
        if not self._earlier_handlers:
            self._listen()  # Training goes on after end_training.
        if steps != self._latest_step:
            self._latest_step = steps
            self._steps_unchecked += 1
            self._is_due |= steps % self._every == 0

    def _between_batches(self, current: LoaderIteration) -> None:
        if not self._steps_unchecked or not self._run.positions.has_stepped_in(current) or self._run.loop.is_mid_step:
            return
        if current.joined:
            self._warnings.once(
                "joined",
                "Inside join_uneven_inputs the processes take different steps, so checkpoint_every does not save "
                "there. Call save_state after the block, or use global_batch_size instead of it.",
            )
        else:
            self._act()

    def _before_work(self) -> None:
        """Without a loader, the start of the next batch's work is the first sign that a step is over."""
        loop, positions = self._run.loop, self._run.positions
        if not self._steps_unchecked or not positions.steps_without_loader or loop.is_mid_step:
            return
        if loop.all_have_stepped or self._steps_unchecked > self._every:
            positions.holds_fresh_batches = True
            try:
                self._act()
            finally:
                positions.holds_fresh_batches = False

    def _act(self) -> None:
        # On the host, so the device never waits.
        flags = torch.tensor([self._is_signalled, self._is_due], dtype=torch.int32, device="cpu")
        is_signalled, is_due = self._run.world.all_reduce(flags).tolist()
        self._steps_unchecked, self._is_due = 0, False
        if is_signalled:
            folder = self._save_last()
            self._is_signalled = False
            if self._run.world.rank == 0:
                print(f"Stopping on a signal. Step {self._run.loop.steps} is saved in {folder}.", file=sys.stderr)
            raise SystemExit(EXIT_CODE)
        if is_due:
            self._save()
