"""Where in the script an iteration comes from.

A loader sees only calls of `iter` and `next`. Their place in the script tells the loop of the next epoch from a second
loop in this one, and a training loop from a peek.
"""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import linecache
import sys
import weakref
import zlib
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from paceline._internal.core.paths import PACKAGE_FOLDER

CallSite = tuple[tuple[str, int], ...]  # A file and a line for each frame, outermost first.
_PACKAGE = str(PACKAGE_FOLDER)
_CALLERS = 2
_PROGRESS_BARS = {"tqdm", "rich"}
_clock = itertools.count()
_source_lines = functools.cache(linecache.getlines)  # The file may be edited while the job runs.


def call_site() -> CallSite:
    return tuple((frame.f_code.co_filename, frame.f_lineno) for frame in _script_frames())[::-1]


def calling_statement() -> str:
    """The function and line that have asked for a batch, outside any generator."""
    frame = next((each for each in _script_frames() if not each.f_code.co_flags & inspect.CO_GENERATOR), None)
    return "" if frame is None else f"{frame.f_code.co_name}:{frame.f_lineno}"


class Origin:
    """One call of `iter(loader)`.

    Attributes:
        name: The function and statement of the call, which are the same in a later run of the script.
        names: That name, and longer ones with its callers, since one function may both train and evaluate.
        is_in_progress_bar: A progress bar has made the call, at its first batch. No other generator is around it.
        created: When the call was made, on a clock that all origins share.
        begun: When the first batch was asked for, if it has been.
        is_kept: Another statement asked for that batch, so the script has the iterator in a variable.
    """

    def __init__(self) -> None:
        self.site = call_site()
        self.name, frames, wrappers = "", _script_frames(), set()
        for frame in frames:
            self.name += _name_of(frame)
            if not frame.f_code.co_flags & inspect.CO_GENERATOR:  # Such as tqdm's, which every loop shares.
                break
            wrappers.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        self.is_in_progress_bar = bool(wrappers) and wrappers <= _PROGRESS_BARS
        callers = (f"from {_name_of(frame)}" for frame in itertools.islice(frames, _CALLERS))
        self.names = list(itertools.accumulate(callers, initial=self.name))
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

    def was_untrained(self, names: Mapping[str, bool]) -> bool:
        """Whether the run that noted these names has only peeked or evaluated here."""
        return names.get(self.longest_name_in(names)) is False

    def longest_name_in(self, names: Mapping[str, bool]) -> str:
        return next((each for each in reversed(self.names) if each in names), self.name)

    def is_cycled(self) -> bool:
        """Whether `itertools.cycle` has the iterator. This searches the heap, so ask it once an epoch at most."""
        iterator = self._iterator and self._iterator()
        return iterator is not None and any(type(each) is itertools.cycle for each in gc.get_referrers(iterator))

    def shares_statement(self, other: Origin) -> bool:
        """As the loaders of one `zip` do, also where a generator wraps one of them."""
        return all(own == theirs for own, theirs in zip(self.site, other.site, strict=False))


def _name_of(frame: FrameType) -> str:
    code = frame.f_code
    return f"{code.co_name}:{_statement_at(code.co_filename, code.co_firstlineno, frame.f_lineno or 0)} "


@functools.cache
def _statement_at(file: str, first: int, number: int) -> str:
    """The line's text, and how often its function has had it. An edit of the script could move a line's number."""
    lines = [each.strip() for each in _source_lines(file)[first - 1 : number]]
    if not lines or len(lines) <= number - first:
        return str(number)
    return f"{zlib.crc32(ascii(lines[-1]).encode()):08x}.{lines.count(lines[-1])}"


def _script_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame
        frame = frame.f_back
