"""The process's one handler of the signals that ask a job to stop."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import threading
import weakref
from types import FrameType
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_subscribers: weakref.WeakSet[StopSignal] = weakref.WeakSet()
_earlier_handlers: dict[int, Any] = {}
_being_handled: set[int] = set()


class StopSignal:
    """While it is subscribed and alive, SIGTERM and SIGUSR1 set `was_received` instead of ending the process."""

    def __init__(self) -> None:
        self.was_received = False
        self.pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return StopSignal, ()

    @property
    def is_subscribed(self) -> bool:
        return self in _subscribers

    def subscribe(self) -> bool:
        """Returns False if the handler is not installed, and this thread may not install it."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) is not _handle:
                    _earlier_handlers[number] = signal.signal(number, _handle)
        elif signal.getsignal(signal.SIGTERM) is not _handle:
            return False
        self.pid = os.getpid()
        _subscribers.add(self)
        return True

    def unsubscribe(self) -> None:
        _subscribers.discard(self)
        if not _subscribers and threading.current_thread() is threading.main_thread():
            for number, earlier in _earlier_handlers.items():
                if signal.getsignal(number) is _handle:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _handle(number: int, frame: FrameType | None) -> None:
    if number in _being_handled:  # The earlier handler may in turn chain to this one.
        return
    _being_handled.add(number)
    try:
        _dispatch(number, frame)
    finally:
        _being_handled.discard(number)


def _dispatch(number: int, frame: FrameType | None) -> None:
    if _own_subscribers():
        gc.collect()  # A dropped Accelerator lives on in reference cycles, and must not swallow the signal.
    subscribers, earlier = _own_subscribers(), _earlier_handlers[number]
    for subscriber in subscribers:
        subscriber.was_received = True
    if subscribers:
        if callable(earlier):
            with contextlib.suppress(SystemExit):  # The subscriber exits, once it has saved.
                earlier(number, frame)
    elif _subscribers and number != signal.SIGTERM:
        return  # A forked child, such as a loader's worker, is still needed. Its parent ends it with SIGTERM.
    elif callable(earlier):
        earlier(number, frame)
    elif earlier != signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _own_subscribers() -> list[StopSignal]:
    return [each for each in _subscribers if each.pid == os.getpid()]
