"""The signals that a launcher passes on to its workers."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

# Schedulers send these as warnings. A script may save and carry on, so they start no countdown.
WARNINGS = ("SIGUSR1", "SIGUSR2")
_PASSED_ON = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", *WARNINGS) if hasattr(signal, name)
]


class Signals:
    """Python handles signals on the main thread only, so on any other this does nothing."""

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._before = {number: signal.getsignal(number) for number in _PASSED_ON if is_main}

    def route_to(self, receiver: Callable[[signal.Signals], None]) -> None:
        self._install(lambda number, _: receiver(signal.Signals(number)))

    def end_launcher(self) -> None:
        """For times without workers. A handler would not run while torch waits for other nodes."""
        self._install(signal.SIG_DFL)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            for number, handler in self._before.items():
                if handler is not None:
                    signal.signal(number, handler)

    def _install(self, handler: Callable[[int, object], None] | signal.Handlers) -> None:
        for number, before in self._before.items():
            under_nohup = before is signal.SIG_IGN and signal.Signals(number).name == "SIGHUP"
            signal.signal(number, signal.SIG_IGN if under_nohup else handler)
