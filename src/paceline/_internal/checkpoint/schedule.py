"""When `checkpoint_every` wants a save."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class SaveSchedule:
    every: int | None

    def is_due(self, step: int) -> bool:
        """All ranks ask once after each optimizer step, and get the same answer."""
        return self.every is not None and step % self.every == 0
