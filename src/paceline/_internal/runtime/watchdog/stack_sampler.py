"""Finding out, from another thread, whether this rank waits and where it is."""

from __future__ import annotations

import socket
import sys
import threading
import time
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from paceline._internal.core.torch_private import flight_recorder
from paceline._internal.runtime.watchdog import collective_log, frames
from paceline._internal.runtime.watchdog.report import Status

SECONDS_BEFORE_CHECK = 2.0
_LONGEST_TICK = 2.0


@dataclass
class Wait:
    """One unbroken wait, and what the watchdog has done about it.

    Attributes:
        cause: Paceline's open operation, a group's backlog, or a call that does not return.
    """

    cause: object
    seconds: float = 0.0
    collective: flight_recorder.Collective | None = None
    was_looked_up: bool = False
    last_enqueued: int = 0
    check_at: float = SECONDS_BEFORE_CHECK
    exits_checked: int = 0
    is_reported: bool = False
    is_need_announced: bool = False


class _Call:
    """An instruction at which the thread was seen. A loop is seen there again too, but in another frame.

    Attributes:
        frame: Held so that its id is not used again. That holds its callers' tensors too, so only while it may wait.
    """

    def __init__(self, frame: FrameType) -> None:
        self._place = (id(frame), frame.f_code, frame.f_lasti)
        self.frame: FrameType | None = None

    def goes_on_in(self, frame: FrameType) -> bool:
        return self._place == (id(frame), frame.f_code, frame.f_lasti)


class StackSampler:
    """Samples the thread that makes it."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device, self._thread = rank, device, threading.get_ident()
        self._start_ns, self._sampled = time.time_ns(), time.monotonic()
        self._candidates: dict[object, Wait] = {}
        self._call: _Call | None = None
        self.wait: Wait | None = None

    def sample(self) -> None:
        """Update `wait`. Time in which the whole process was suspended does not count."""
        now = time.monotonic()
        elapsed, self._sampled = min(now - self._sampled, _LONGEST_TICK), now
        causes = self._causes()
        # An idle group keeps a backlog if its last collectives finished out of order. New work there is a new wait.
        going_on = {
            cause: wait
            for cause, wait in self._candidates.items()
            if wait.collective or not wait.was_looked_up or wait.last_enqueued == causes.get(cause)
        }
        self._candidates = {cause: going_on.get(cause) or Wait(cause, -elapsed) for cause in causes}
        for wait in self._candidates.values():
            wait.seconds += elapsed
            is_due = wait.seconds >= SECONDS_BEFORE_CHECK - 1 and not wait.was_looked_up
            if is_due and not isinstance(wait.cause, _Call):
                backlog = wait.cause if isinstance(wait.cause, flight_recorder.Backlog) else None
                wait.collective = flight_recorder.oldest_unfinished(self._start_ns, self._thread, backlog)
                wait.was_looked_up, wait.last_enqueued = True, causes[wait.cause]
        real = [
            wait
            for wait in self._candidates.values()
            if wait.collective or not isinstance(wait.cause, flight_recorder.Backlog)
        ]
        self.wait = max(real, key=lambda wait: (wait.collective is not None, wait.seconds), default=None)

    def status(self) -> Status:
        wait, operation = self.wait, collective_log.open_operation(self._thread)
        goes_on = wait is not None and wait.cause in self._causes()
        status = self._status_at(frame := self._frame())
        if operation is not None:
            status.waits_in = operation.label or (operation.group and status.called) or operation.kind
        if wait is not None and goes_on:
            status.seconds, status.collective = wait.seconds, wait.collective
            if isinstance(wait.cause, collective_log.Operation):
                status.needs = wait.cause.group and (wait.cause.group, wait.cause.number)
            elif wait.collective is not None:
                name = wait.collective.name
                status.waits_in = f"{status.called} ({name})" if status.called else name
                if frame is not None and frames.surely_waits_for_collective(frame):
                    status.needs = wait.collective[:2]
            else:
                status.waits_in = status.called or "wait"
            status.entered = flight_recorder.latest_numbers(self._start_ns)
        return status

    def exit_status(self) -> Status:
        """Called on the sampled thread when it leaves the group."""
        status = self._status_at(sys._getframe())
        status.entered, status.has_exited = flight_recorder.latest_numbers(self._start_ns), True
        return status

    def release_frame(self) -> None:
        if (call := self._call) is not None:
            call.frame = None

    def _causes(self) -> dict[Any, int]:
        """What may be holding the thread now. One that works on beside an asynchronous collective is not held."""
        if (operation := collective_log.open_operation(self._thread)) is not None:
            self._call = None
            return {operation: 0}
        if (frame := self._frame()) is None:
            return {}
        call = self._call
        if call is None or not call.goes_on_in(frame):
            self._call = _Call(frame)
            return {}
        causes: dict[Any, int] = {call: 0} if frames.waits_for_ranks(frame) else {}
        if frames.may_wait_for_collective(frame, self._device):
            causes |= flight_recorder.backlogs()
        call.frame = frame if causes else None
        return causes

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread)

    def _status_at(self, frame: FrameType | None) -> Status:
        lines, called = frames.describe_stack(frame)
        return Status(self._rank, socket.gethostname(), lines, called, operations=collective_log.recent_operations())
