"""The loader iterations that are under way in this process.

They tell `backward`, `gather` and the like which batch the loop is in. A free function such as `gather` has no
Accelerator to ask, so there is one record for the whole process.
"""

from __future__ import annotations

from typing import Any, Generic, Protocol, TypeVar


class Iteration(Protocol):
    loader: Any

    def join_collective(self) -> bool:
        """Note that the loop communicates. Returns whether this rank has anything real to contribute."""


_Iteration = TypeVar("_Iteration", bound=Iteration)


class ActiveIterations(Generic[_Iteration]):
    """Holds at most one iteration per loader. The one that gave the latest batch comes last."""

    def __init__(self) -> None:
        self._open: list[_Iteration] = []

    def __contains__(self, iteration: object) -> bool:
        return iteration in self._open

    def __len__(self) -> int:
        return len(self._open)

    def activate(self, iteration: _Iteration) -> None:
        """Make this the latest iteration, in place of any other over its loader."""
        if not self._open or self._open[-1] is not iteration:
            progress = iteration.loader.progress
            self._open = [*(each for each in self._open if each.loader.progress is not progress), iteration]

    def discard(self, iteration: _Iteration) -> None:
        self._open = [each for each in self._open if each is not iteration]

    def over(self, loader: Any) -> _Iteration | None:
        """The iteration over a loader, or over a copy of it that skips batches."""
        return next((each for each in self._open if each.loader.progress is loader.progress), None)

    def of(self, owner: object) -> list[_Iteration]:
        """The iterations over an owner's loaders, and over loaders that have no owner."""
        return [each for each in self._open if each.loader.owner is owner or each.loader.owner is None]

    def latest_of(self, owner: object) -> _Iteration | None:
        for each in self._open[::-1]:
            if each.loader.owner is owner or each.loader.owner is None:
                return each
        return None

    def latest_sharded(self) -> _Iteration | None:
        """The latest iteration, of any owner, that gives each rank its own batches."""
        return next((each for each in reversed(self._open) if not each.loader.is_unsharded), None)

    def join_collective(self) -> bool:
        """Note that the script communicates. Returns whether this rank has anything real to contribute."""
        current = self.latest_sharded()
        return current is None or current.join_collective()


ACTIVE_ITERATIONS: ActiveIterations[Any] = ActiveIterations()
