"""Finding out, from another thread, whether this rank waits and where it is."""

from __future__ import annotations

import linecache
import os
import socket
import sys
import sysconfig
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from paceline._internal.core.paths import PACKAGE_FOLDER
from paceline._internal.runtime.watchdog import collective_log, flight_recorder
from paceline._internal.runtime.watchdog.report import Status

SECONDS_BEFORE_CHECK = 2.0
_LONGEST_TICK = 2.0
_FRAMEWORKS = tuple(f"{folder}{os.sep}" for folder in (PACKAGE_FOLDER, Path(torch.__file__).parent))
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


@dataclass
class Wait:
    """One unbroken wait, and what the watch has done about it."""

    mark: object
    seconds: float = 0.0
    collective: flight_recorder.Collective | None = None
    was_looked_up: bool = False
    last_enqueued: int = 0
    check_at: float = SECONDS_BEFORE_CHECK
    exits_checked: int = 0
    is_reported: bool = False


class StackSampler:
    """Watches the thread that makes it."""

    def __init__(self, rank: int) -> None:
        self._rank, self._thread = rank, threading.get_ident()
        self._start_ns, self._looked = time.time_ns(), time.monotonic()
        self._candidates: dict[object, Wait] = {}
        self.wait: Wait | None = None

    def look(self) -> None:
        """Update `wait`. Time in which the whole process was suspended does not count."""
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, _LONGEST_TICK), now
        operation = collective_log.open_operation(self._thread)
        marks: dict[Any, int] = {operation: 0} if operation else flight_recorder.unfinished_channels()
        # An idle channel keeps a mark if its last collectives finished out of order. New work there is a new wait.
        going_on = {
            mark: wait
            for mark, wait in self._candidates.items()
            if wait.collective or not wait.was_looked_up or wait.last_enqueued == marks.get(mark)
        }
        self._candidates = {mark: going_on.get(mark) or Wait(mark, -elapsed) for mark in marks}
        for wait in self._candidates.values():
            wait.seconds += elapsed
            if wait.seconds >= SECONDS_BEFORE_CHECK - 0.5 and not wait.was_looked_up:
                channel = wait.mark if isinstance(wait.mark, flight_recorder.Mark) else None
                wait.collective = flight_recorder.oldest_unfinished(self._start_ns, self._thread, channel)
                wait.was_looked_up, wait.last_enqueued = True, marks[wait.mark]
        real = [wait for wait in self._candidates.values() if operation or wait.collective]
        self.wait = max(real, key=lambda wait: wait.seconds, default=None)

    def status(self) -> Status:
        wait, operation = self.wait, collective_log.open_operation(self._thread)
        lines, called = _describe_stack(sys._current_frames().get(self._thread))
        status = Status(self._rank, socket.gethostname(), lines, called, operations=collective_log.recent_operations())
        if operation is not None:
            status.waits_in = operation.label or (operation.group and called) or operation.kind
        if wait is not None and (wait.mark is operation or wait.mark in flight_recorder.unfinished_channels()):
            status.seconds, status.collective = wait.seconds, wait.collective
            if operation is None and wait.collective is not None:
                status.waits_in = f"{called} ({wait.collective.name})" if called else wait.collective.name
        return status

    def farewell(self) -> Status:
        """Called on the watched thread when it leaves the group."""
        lines, called = _describe_stack(sys._getframe())
        status = Status(self._rank, socket.gethostname(), lines, called, operations=collective_log.recent_operations())
        status.final_numbers = flight_recorder.latest_numbers(self._start_ns)
        return status


def _describe_stack(frame: FrameType | None) -> tuple[list[str], str]:
    """The innermost lines outside torch, Paceline and Python, and the function that the first of them has called."""
    chosen: list[FrameType] = []
    called, has_own_code = "", False
    while frame is not None:
        file = frame.f_code.co_filename
        is_installed = "-packages" + os.sep in file
        if file.startswith(_FRAMEWORKS) or (file.startswith(_STANDARD_LIBRARY) and not is_installed):
            if not chosen and frame.f_code.co_name not in ("_wrapped_call_impl", "wrapper", "decorate_context"):
                called = frame.f_code.co_name
        elif len(chosen) < 2 or not (has_own_code or is_installed):  # Under Trainer the script is many frames out.
            chosen.append(frame)
            has_own_code = has_own_code or not is_installed
        frame = frame.f_back
    return [_describe_line(each) for each in chosen], called if chosen else ""


def _describe_line(frame: FrameType) -> str:
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    source = linecache.getline(file, line).strip()[:60]
    return f"{file.rpartition('-packages' + os.sep)[2]}:{line} in {frame.f_code.co_name}" + f": {source}" * bool(source)
