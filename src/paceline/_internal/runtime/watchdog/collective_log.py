"""A record of Paceline's own collectives. This is all that the watch adds to a step."""

from __future__ import annotations

import threading
from collections import deque
from types import TracebackType

_REMEMBERED = 16

# For each channel, the number and the kind of its latest operations. None after an exception, which may have struck
# before or after the others took part.
_tallies: dict[str, deque[tuple[int, str]] | None] = {}
_open_by_thread: dict[int, Operation] = {}


class Operation:
    """Surrounds one collective.

    Args:
        channel: The name that the channel has on every rank.
        kind: What must be equal on every rank.
        label: What a report calls it, if not the name of the function that the script called.
    """

    __slots__ = ("channel", "kind", "label")

    def __init__(self, channel: str, kind: str, label: str | None = None) -> None:
        self.channel, self.kind, self.label = channel, kind, label

    def __enter__(self) -> None:
        if (tally := open_tally(self.channel)) is not None:
            tally.append((tally[-1][0] + 1, self.kind))
        _open_by_thread[threading.get_ident()] = self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        _open_by_thread.pop(threading.get_ident(), None)
        if kind is not None:
            _tallies[self.channel] = None


def open_tally(channel: str) -> deque[tuple[int, str]] | None:
    if channel not in _tallies:
        _tallies[channel] = deque([(0, "")], _REMEMBERED)
    return _tallies[channel]


def open_operation(thread: int) -> Operation | None:
    return _open_by_thread.get(thread)


def recent_operations() -> dict[str, list[tuple[int, str]]]:
    return {channel: list(tally) for channel, tally in list(_tallies.items()) if tally is not None}


def clear() -> None:
    """torch gives a new group the names of the old one's channels."""
    _tallies.clear()
