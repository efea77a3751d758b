"""When `checkpoint_every` wants a save."""

from __future__ import annotations

import time
from typing import Any

from paceline._internal.core.settings.checkpointing import seconds_in


class SaveSchedule:
    """`every` is a number of steps, or a time such as `"30m"`."""

    def __init__(self, every: int | str | None) -> None:
        self._every = every
        self.steps = every if isinstance(every, int) else None
        self._seconds = seconds_in(every) if isinstance(every, str) else None
        self.restart_clock()

    def __reduce__(self) -> tuple[Any, ...]:
        return SaveSchedule, (self._every,)  # The clock means nothing in another process.

    def is_due(self, step: int) -> bool:
        """All ranks ask once after each optimizer step, and get the same answer."""
        return self.steps is not None and step % self.steps == 0

    def is_time(self) -> bool:
        """By this rank's clock alone, so the ranks must vote before they act on it."""
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds

    def restart_clock(self) -> None:
        self._since = time.monotonic()
