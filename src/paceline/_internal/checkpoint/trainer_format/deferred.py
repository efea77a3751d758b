"""Copying tensors when Trainer wants to write them, and writing them later on another thread."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from paceline._internal.checkpoint.staging import Stager
from paceline._internal.runtime.distributed.group import Group

# Called as `write(copy of the state, the ranks)`.
Write = Callable[[Any, Group], None]
deferring: ContextVar[DeferredWrites | None] = ContextVar("deferring", default=None)


class DeferredWrites:
    """The writes of one save.

    Args:
        stagers: They keep the copies' memory from one save to the next.
    """

    def __init__(self, folder: Path, stagers: list[Stager]) -> None:
        self._folder, self._stagers, self._taken = folder, stagers, 0
        self.own: list[Callable[[Group], None]] = []
        self.collective: list[Callable[[Group], None]] = []

    def covers(self, path: Any) -> bool:
        return isinstance(path, (str, os.PathLike)) and Path(path).is_relative_to(self._folder)

    def add(self, state: Any, write: Write, is_collective: bool = False, is_copy: bool = False) -> None:
        """`is_collective` if all ranks add this write, and `is_copy` if nothing else holds the state's memory."""
        stager = Stager()
        if not is_copy:
            if self._taken == len(self._stagers):
                self._stagers.append(stager)
            stager, self._taken = self._stagers[self._taken], self._taken + 1
            state = stager.take(state)

        def run(group: Group) -> None:
            stager.wait()
            write(state, group)

        (self.collective if is_collective else self.own).append(run)
