"""One round of a node's workers: when they must have ended, and what their exit codes mean."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from paceline._internal.launch import failures
from paceline._internal.launch.orphan_reaper import kill_with_children

SAVED_ON_SIGNAL = 75
SECONDS_AFTER_FAILURE = 15.0
# How long the others get to end by themselves. That tells a cause from its effects, and lets a traceback finish.
_SECONDS_TO_SETTLE = 2.0


class Ending(NamedTuple):
    code: int
    summary: str = ""


SAVED = Ending(SAVED_ON_SIGNAL, "the job saved its state and stopped. Run it again to resume.")


class Worker(NamedTuple):
    pid: int
    exit_code: Callable[[], int | None]


class Workers:
    """The worker processes that are still running, with the deadlines for stopping them.

    Args:
        folder: Where the workers record their exceptions.
        signal_groups: Signal each worker's children too. A shell would not pass a signal on, whereas a script's loader
            processes must outlive it for the script to save.
    """

    def __init__(self, by_rank: Mapping[int, Worker], folder: Path, grace: float, signal_groups: bool) -> None:
        self.running = dict(by_rank)
        self._succeeded: list[int] = []
        self._has_saved = self.were_terminated = False
        self._folder, self._grace = folder, grace
        self._kill = os.killpg if signal_groups and os.name == "posix" else os.kill
        self._failed: dict[int, int] = {}
        self._passed_on: set[int] = set()
        self._is_stopping = self._were_overdue = False
        self._terminate_at = self._kill_at = math.inf

    @property
    def are_ending(self) -> bool:
        return self._kill_at < math.inf

    @property
    def died_of_signal(self) -> signal.Signals | None:
        """The signal that the launcher passed on, if it ended a worker."""
        return next((signal.Signals(-code) for code in self._failed.values() if -code in self._passed_on), None)

    def pass_on(self, number: signal.Signals, means_stop: bool) -> None:
        """After a signal that means "stop" the workers have the grace period, or until a second ^C."""
        if means_stop:
            self._is_stopping = True
            self._kill_within(0 if number == signal.SIGINT and number in self._passed_on else self._grace)
        self._passed_on.add(number)
        self._send(number)

    def wind_down(self, seconds: float, settle: float = _SECONDS_TO_SETTLE) -> None:
        """Send SIGTERM after `settle`, and SIGKILL `seconds` later."""
        self._terminate_at = min(self._terminate_at, time.monotonic() + settle)
        self._kill_within(settle + min(seconds, self._grace))

    def poll(self) -> None:
        """Collect exit codes, and act on deadlines."""
        for rank, worker in list(self.running.items()):
            if (code := worker.exit_code()) is None:
                continue
            del self.running[rank]
            if code == SAVED_ON_SIGNAL:
                self._has_saved = True
                self._kill_within(self._grace)
            elif code:
                if not self.were_terminated and not self._were_overdue:
                    self._failed[rank] = code
                if not self._is_stopping:
                    kill_with_children(worker.pid)
                    self.wind_down(SECONDS_AFTER_FAILURE)
            else:
                self._succeeded.append(rank)
        if self.running and time.monotonic() >= self._kill_at:
            self._were_overdue = True
            for worker in self.running.values():
                kill_with_children(worker.pid)
        elif self.running and time.monotonic() >= self._terminate_at and not self.were_terminated:
            self.were_terminated = True
            self._send(signal.SIGTERM)

    def take_succeeded(self) -> list[int]:
        """The ranks that have exited with 0 since the last call."""
        ranks, self._succeeded = self._succeeded, []
        return ranks

    def wait(self) -> None:
        while self.running:
            time.sleep(0.02)
            self.poll()

    def ending(self) -> Ending:
        if self._is_stopping and (number := self.died_of_signal):
            return Ending(128 + number)
        if self._failed:
            return Ending(*failures.explain(self._folder, self._failed))
        if self._were_overdue and not self.were_terminated:
            return Ending(
                137, f"processes were killed, since they took over {self._grace:g} s (--grace_period) to end."
            )
        return SAVED if self._has_saved else Ending(0)

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)

    def _send(self, number: signal.Signals) -> None:
        for worker in list(self.running.values()):
            with contextlib.suppress(ProcessLookupError):
                self._kill(worker.pid, number)
