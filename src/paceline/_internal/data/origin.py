"""Where in the script an iteration comes from.

A loader sees only calls of `iter` and `next`. Their place in the script tells the loop of the next epoch from a second
loop in this one, and a training loop from a peek.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from paceline._internal.core.paths import PACKAGE_FOLDER

CallSite = tuple[tuple[str, int], ...]  # A file and a line for each frame, outermost first.
_PACKAGE = str(PACKAGE_FOLDER)
_clock = itertools.count()


def call_site() -> CallSite:
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _script_frames())[::-1]


class Origin:
    """One call of `iter(loader)`.

    Attributes:
        name: The function and line of the call, which are the same in a later run of the script.
        created: When the call was made, on a clock that all origins share.
        begun: When the first batch was asked for, if it has been.
        is_kept: Another statement asked for that batch, so the script has the iterator in a variable.
    """

    def __init__(self) -> None:
        self.site = call_site()
        self.name = ""
        for frame in _script_frames():
            self.name += f"{frame.f_code.co_name}:{frame.f_lineno} "
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # Such as tqdm's, which every loop shares.
                break
        self.created = next(_clock)
        self.begun: int | None = None
        self.is_kept = False
        self._iterator: weakref.ref[Iterator[Any]] | None = None

    def watch(self, iterator: Iterator[Any]) -> None:
        self._iterator = weakref.ref(iterator)

    def begin(self) -> None:
        self.begun, self.is_kept = next(_clock), call_site() != self.site

    @property
    def is_dropped(self) -> bool:
        return self._iterator is not None and self._iterator() is None

    def is_cycled(self) -> bool:
        """Whether `itertools.cycle` has the iterator. This searches the heap, so ask it once after a resume only."""
        iterator = self._iterator and self._iterator()
        return iterator is not None and any(type(each) is itertools.cycle for each in gc.get_referrers(iterator))

    def shares_statement(self, other: Origin) -> bool:
        """As the loaders of one `zip` do, also where a generator wraps one of them."""
        return all(own == theirs for own, theirs in zip(self.site, other.site, strict=False))


def _script_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame
        frame = frame.f_back
