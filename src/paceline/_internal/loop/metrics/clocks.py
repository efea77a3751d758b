"""Time as the device sees it. The host runs ahead of a GPU, so its own clock cannot say where a GPU's time went."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import Any

import torch

Stamp = Any
Interval = tuple[Stamp, Stamp]
_DEVICES_WITH_EVENTS = ("cuda", "xpu")


class HostClock:
    """Right for a device that has finished each operation when its call returns."""

    now = staticmethod(time.perf_counter)

    def has_reached(self, stamp: Stamp) -> bool:
        return True

    def seconds(self, intervals: Iterable[Interval]) -> float:
        """Their total length, or NaN if it is unknown. This never waits."""
        total = 0.0
        for start, end in intervals:
            total += end - start
        return total


class DeviceClock(HostClock):
    """A stamp is an event on the current stream, or None while a CUDA graph is being captured."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def now(self) -> Stamp:
        if self._is_capturing():
            return None
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def has_reached(self, stamp: Stamp) -> bool:
        return not self._is_capturing() and bool(stamp.query())

    def seconds(self, intervals: Iterable[Interval]) -> float:
        # A script that changes streams may have left an earlier event behind.
        return sum(
            start.elapsed_time(end) / 1000 if _is_done(start) and _is_done(end) else math.nan
            for start, end in intervals
        )

    def _is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def clock_for(device: torch.device) -> HostClock:
    return DeviceClock(device) if device.type in _DEVICES_WITH_EVENTS else HostClock()


def _is_done(event: Stamp) -> bool:
    return event is not None and bool(event.query())
