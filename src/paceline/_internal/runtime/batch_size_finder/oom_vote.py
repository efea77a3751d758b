"""Work that all ranks give up together when memory runs out on one.

A rank cannot be called back from a collective. Aborting one leaves the group unusable, and under NCCL lets a queued
optimizer step run on half-reduced gradients. So no rank enters a collective until all its members have come to it,
which they learn from votes on a group of their own. A rank whose memory has run out says so in the next vote.
The votes cost time, so they end when every rank has shown, by a few optimizer steps, that the size fits.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.optim.optimizer import register_optimizer_step_post_hook

from paceline._internal.core.errors import CollectiveError
from paceline._internal.core.torch_private import dispatcher
from paceline._internal.core.torch_private.distributed import collective_counts, get_timeout, set_timeout
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.watchdog import collective_log
from paceline._internal.runtime.watchdog.report import name_ranks

GUARDED_STEPS = 10
_LONGEST_ATTEMPT = timedelta(days=7)
UNGUARDED_WAIT = timedelta(seconds=30)
# Any other ballot stands for the group whose collective the rank has come to.
_FINISHED, _OUT_OF_MEMORY, _OUT_OF_MEMORY_INSIDE, _POINT_TO_POINT = -1, -2, -3, -4
_INSIDE = "they have entered the collective in which it happened"
_HAS_FITTED = f"the ranks stopped checking on each other when the size had fitted for {GUARDED_STEPS} steps"


class Attempt:
    """One call of a function on every rank of `voters`, which spans the job.

    Attributes:
        short_ranks: The ranks whose memory is known to have run out.
    """

    def __init__(self, voters: Group, is_out_of_memory: Callable[[BaseException], bool], description: str) -> None:
        self._voters, self._is_out_of_memory, self._description = voters, is_out_of_memory, description
        self._thread, self._lock = threading.current_thread(), threading.RLock()
        self._timeout: timedelta | None = None
        self._why_unguarded: str | None = None
        self._steps = 0
        self._counts: dict[str, int] = {}
        self.short_ranks: list[int] = []

    @property
    def summary(self) -> str:
        return f"{name_ranks(self.short_ranks)} ran out of memory {self._description}"

    def run(self, function: Callable[[], Any]) -> Any:
        """The function's result, which means nothing if there are `short_ranks` afterwards."""
        result, ballot = None, _FINISHED
        try:
            if self._voters.size == 1:
                return function()
            with self._guarding():
                result = function()
        except Exception as error:
            # On its way out of a hook or a future, the error that stops a rank may have become any other.
            if not self.short_ranks and not self._is_out_of_memory(error):
                raise
            ballot = _OUT_OF_MEMORY_INSIDE if self._why_unguarded == _INSIDE else _OUT_OF_MEMORY
        if self._voters.size == 1:
            self.short_ranks = [0]
        with self._lock:
            while not self.short_ranks and self._close(ballot) != {_FINISHED}:
                pass
        if self.short_ranks and self._why_unguarded == _HAS_FITTED:
            self._check_nothing_is_unmatched()
        return None if self.short_ranks else result

    def _check_nothing_is_unmatched(self) -> None:
        """A collective that only some ranks have started would pair up with one of the next attempt."""
        own = {name: count - self._counts.get(name, 0) for name, count in collective_counts().items()}
        everyones = self._voters.all_gather_object("find_executable_batch_size, to compare collectives", own)
        distinct = {entry for counts in everyones for entry in counts.items()}
        if len(distinct) > len(dict(distinct)):
            raise self._cannot_retry(self.short_ranks, _HAS_FITTED)

    @contextlib.contextmanager
    def _guarding(self) -> Iterator[None]:
        dispatcher.add_collective_hook(self._intercept)
        try:
            with register_optimizer_step_post_hook(self._after_step):
                yield
        finally:
            dispatcher.remove_collective_hook(self._intercept)

    def _after_step(self, *_: Any) -> None:
        self._steps += 1
        if self._why_unguarded == _HAS_FITTED and dispatcher.has_python_kernels():
            dispatcher.remove_collective_hook(self._intercept)

    def _close(self, ballot: int) -> set[int]:
        if ballot == _FINISHED:
            return set(self._vote(ballot, 0, _LONGEST_ATTEMPT))
        with collective_log.Operation(None, "vote", "find_executable_batch_size, having run out of memory"):
            try:
                return set(self._vote(ballot, 0, UNGUARDED_WAIT if self._why_unguarded else _LONGEST_ATTEMPT))
            except RuntimeError as error:
                if self._why_unguarded is None or isinstance(error, CollectiveError):
                    raise
                raise self._cannot_retry([self._voters.rank], self._why_unguarded) from None

    def _cannot_retry(self, ranks: list[int], reason: str) -> CollectiveError:
        return CollectiveError(
            f"{name_ranks(ranks)} ran out of memory {self._description}, and the others cannot be called back, "
            f"because {reason}. Pass a smaller starting_batch_size."
        )

    def _intercept(self, name: str, group: dist.ProcessGroup, start: Callable[[], Any]) -> Any:
        thread = threading.current_thread()
        # The threads that torch starts for autograd and for callbacks appear as dummies.
        is_ours = thread is self._thread or type(thread).__name__ == "_DummyThread"
        if not is_ours or group.size() == 1 or group.group_name == self._votes_group.group_name:
            return start()
        with self._lock:
            if self._why_unguarded is None and not self.short_ranks:
                self._wait_for_members(name, group)
            if self.short_ranks:
                raise torch.OutOfMemoryError(f"{self.summary}.")
            try:
                return start()
            except RuntimeError as error:
                if self._is_out_of_memory(error):
                    self._why_unguarded = _INSIDE
                raise

    def _wait_for_members(self, name: str, group: dist.ProcessGroup) -> None:
        handled = sys.exc_info()[1]
        if handled is not None and self._is_out_of_memory(handled):
            ballot = _OUT_OF_MEMORY  # This is a `finally` block, and the others are at some other collective.
        elif name in dispatcher.POINT_TO_POINT:
            ballot = _POINT_TO_POINT
        else:
            ballot = xxhash.xxh64_intdigest(group.group_name.encode()) >> 1
        while self._why_unguarded is None and not self.short_ranks:
            if self._vote(ballot, group.size(), get_timeout(group))[ballot] >= group.size():
                return

    def _vote(self, ballot: int, members: int, timeout: timedelta) -> Counter[int]:
        """How many ranks have cast each ballot. All draw the same conclusions from it."""
        if timeout != self._timeout:
            set_timeout(self._votes_group, timeout)
            self._timeout = timeout
        own = torch.tensor([ballot, members, self._steps], device=self._voters.host_device)
        everyones = own.new_empty((self._voters.size, 3))
        self._votes_group.allgather([list(everyones)], [own]).wait()
        votes = everyones.tolist()
        counts = Counter(each for each, _, _ in votes)
        short = [rank for rank, (each, _, _) in enumerate(votes) if each in (_OUT_OF_MEMORY, _OUT_OF_MEMORY_INSIDE)]
        if 0 < counts[_OUT_OF_MEMORY_INSIDE] < len(votes):
            raise self._cannot_retry(short, _INSIDE)
        self.short_ranks = short
        if _POINT_TO_POINT in counts:  # Its wait comes later, where nothing sees it.
            self._why_unguarded = "the function sends from one rank to another"
        elif not any(each >= 0 and counts[each] >= needed for each, needed, _ in votes):
            self._why_unguarded = self._why_unguarded or "the ranks enter their collectives in different orders"
        elif not self._why_unguarded and len(counts) == 1 and min(steps for _, _, steps in votes) >= GUARDED_STEPS:
            self._why_unguarded, self._counts = _HAS_FITTED, collective_counts()
        return counts

    @property
    def _votes_group(self) -> Any:
        return self._voters.cpu_group
