"""Ending a trial on all ranks when it fails on one, though the others are about to wait for it in FSDP."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

# FSDP calls these. torch 2.13 has renamed the first two, and the last carries gradients in 8 bits.
_COLLECTIVES = (
    *("all_gather_into_tensor", "reduce_scatter_tensor"),
    *("all_gather_single", "reduce_scatter_single"),
    "all_to_all_single",
)


class Lockstep:
    """The ranks vote before each collective. A rank that has failed answers with its vote at the end of the run.

    Attributes:
        failure: Another rank's, which has stopped this one. The vote that told of it is the run's last.
    """

    def __init__(self, vote: Callable[[], str | None]) -> None:
        self.failure: str | None = None
        self._vote, self._is_voting = vote, False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name in filter(vars(dist).__contains__, _COLLECTIVES):
                undo.callback(setattr, dist, name, collective := getattr(dist, name))
                setattr(dist, name, functools.partial(self._after_a_vote, collective))
            yield

    def _after_a_vote(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not self._is_voting:
            self._is_voting = True
            try:
                self.failure = self.failure or self._vote()
            finally:
                self._is_voting = False
            if self.failure:
                raise RuntimeError(self.failure)
        return collective(*args, **kwargs)
