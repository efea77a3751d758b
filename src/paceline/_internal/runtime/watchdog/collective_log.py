"""A record of Paceline's own collectives. This is all that the watchdog adds to a step."""

from __future__ import annotations

import threading
from collections import deque
from types import TracebackType

_REMEMBERED = 16

# For each group, the number and the kind of its latest operations. None after an exception, which may have struck
# before or after the others took part.
_logs: dict[str, deque[tuple[int, str]] | None] = {}
_open_by_thread: dict[int, Operation] = {}


class Operation:
    """Surrounds one collective. An asynchronous one is entered again to wait for it.

    Args:
        group: The name that the process group has on every rank. None for a wait that the ranks do not all make.
        kind: What must be equal on every rank.
        label: What a report calls it, if not the name of the function that the script called.
    """

    __slots__ = ("group", "kind", "label", "number")

    def __init__(self, group: str | None, kind: str, label: str | None = None) -> None:
        self.group, self.kind, self.label, self.number = group, kind, label, 0

    def __enter__(self) -> Operation:
        if self.group is not None and not self.number and (log := open_log(self.group)) is not None:
            self.number = log[-1][0] + 1
            log.append((self.number, self.kind))
        _open_by_thread[threading.get_ident()] = self
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        _open_by_thread.pop(threading.get_ident(), None)
        if kind is not None and self.group is not None:
            _logs[self.group] = None


def open_log(group: str) -> deque[tuple[int, str]] | None:
    if group not in _logs:
        _logs[group] = deque([(0, "")], _REMEMBERED)
    return _logs[group]


def open_operation(thread: int) -> Operation | None:
    return _open_by_thread.get(thread)


def recent_operations() -> dict[str, list[tuple[int, str]]]:
    return {group: list(log) for group, log in list(_logs.items()) if log is not None}


def clear() -> None:
    """torch gives new process groups the names of the ones that it has destroyed."""
    _logs.clear()
