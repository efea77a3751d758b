"""Which iterations a backward pass takes its batches from."""

from __future__ import annotations

from typing import Any

from paceline._internal.data.iteration import LoaderIteration


class BatchUse:
    """A backward pass is taken to use every batch that the loop has fetched for it, and so both batches of a `zip`."""

    def __init__(self) -> None:
        self._fetched: dict[Any, LoaderIteration] = {}  # Since the latest backward pass, for each loader.

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchUse, ()

    def note_batch(self, current: LoaderIteration) -> None:
        progress = current.loader.progress
        self._fetched.pop(progress, None)
        self._fetched[progress] = current

    def note_backward(self) -> list[LoaderIteration]:
        """Returns the open iterations that have given a batch since the last call, in the order of those batches."""
        used: list[LoaderIteration] = []
        for each in self._fetched.values():
            if not each.is_closed:
                each.uses += 1
                used.append(each)
        fetched, self._fetched = self._fetched, {}
        if len(used) < len(fetched):
            # As in `next(iter(loader))`. One that came before the loop's own batch was only a peek.
            ordered = list(fetched.values())
            for each in ordered[ordered.index(used[0]) if used else 0 :]:
                each.is_sampled = each.is_closed
        return used
