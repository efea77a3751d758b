"""Which iterations a backward pass takes its batches from."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from paceline._internal.core.nested import tensors_in
from paceline._internal.data.iteration import LoaderIteration


class BatchUse:
    """A backward pass is taken to use every batch that the loop has fetched for it, and so both batches of a `zip`.

    Attributes:
        has_stray_step: A step has trained on a batch that no open iteration held, so the loaders' positions may not be
            the loop's.
        has_backward: A backward pass has been noted since the latest step.
    """

    def __init__(self) -> None:
        self.has_stray_step = self.has_backward = False
        self._fetched: dict[Any, LoaderIteration] = {}  # Since the latest backward pass, for each loader.
        self._first_batches: dict[Any, list[weakref.ref[torch.Tensor]]] = {}
        self._has_stepped = self._trains_on_loaders = self._is_stray = self._finishes_window = False

    def note_batch(self, current: LoaderIteration, batch: Any) -> None:
        progress = current.loader.progress
        self._fetched.pop(progress, None)
        self._fetched[progress] = current
        if not self._trains_on_loaders and current.batches == 1:
            self._first_batches[progress] = [weakref.ref(each) for each in tensors_in(batch)]

    def note_backward(self, is_in_iteration: bool) -> list[LoaderIteration]:
        """Returns the open iterations that have given a batch since the last call, in the order of those batches."""
        fetched, self._fetched, self.has_backward = self._fetched, {}, True
        used = [each for each in fetched.values() if not each.is_closed]
        for each in used:
            each.note_use()
            self._trains_on_loaders = True
        if len(used) < len(fetched):
            # One that came before the loop's own batch was only a peek, or an evaluation.
            ordered = list(fetched.values())
            for each in ordered[ordered.index(used[0]) if used else 0 :]:
                if each.is_closed:
                    self._note_closed(each)
        self._is_stray = self._trains_on_loaders and not (is_in_iteration or self._finishes_window)
        self.has_stray_step |= self._is_stray and self._has_stepped  # Before any step, it may be a dry run.
        return used

    def note_step(self) -> None:
        self.has_stray_step |= self._is_stray
        self._has_stepped = True
        self._is_stray = self._finishes_window = self.has_backward = False

    def _note_closed(self, closed: LoaderIteration) -> None:
        closed.is_sampled = True
        # A loop that fetches a step's batches together meets the loader's end before it uses the last ones.
        self._finishes_window |= closed.is_trained_on
        first = self._first_batches.get(closed.loader.progress)
        # `list(loader)` keeps every batch, which an evaluation does not.
        is_kept = closed.batches > 1 and bool(first) and all(each() is not None for each in first or ())
        self._trains_on_loaders |= is_kept or (closed.batches == 1 and not closed.is_exhausted)
