"""Work that all processes give up together when memory runs out on one.

A process cannot be called back from a collective. Aborting one leaves the group unusable, and under NCCL lets a queued
optimizer step run on half-reduced gradients. So no process enters a collective until all its members have come to it,
which they learn from votes on a channel of their own. A process whose memory has run out says so in the next vote.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from paceline._internal.core.errors import CollectiveError
from paceline._internal.runtime.batch_size_finder.collective_hook import POINT_TO_POINT, intercepting, timeout_of
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.watchdog import collective_log
from paceline._internal.runtime.watchdog.report import name_ranks

LONGEST_ATTEMPT = timedelta(days=7)
UNGUARDED_WAIT = timedelta(seconds=30)
# Any other ballot stands for the group whose collective the process has come to.
_FINISHED, _OUT_OF_MEMORY, _OUT_OF_MEMORY_INSIDE, _POINT_TO_POINT = -1, -2, -3, -4
_INSIDE = "they have entered the collective in which it happened"


class Attempt:
    """One call of a function on every process of `voters`, which spans the job.

    Attributes:
        short_ranks: The ranks whose memory is known to have run out.
    """

    def __init__(self, voters: Group, is_out_of_memory: Callable[[BaseException], bool], description: str) -> None:
        self._voters, self._is_out_of_memory, self._description = voters, is_out_of_memory, description
        self._thread, self._lock = threading.current_thread(), threading.RLock()
        self._timeout: timedelta | None = None
        self._why_unguarded: str | None = None
        self.short_ranks: list[int] = []

    @property
    def news(self) -> str:
        return f"{name_ranks(self.short_ranks)} ran out of memory {self._description}"

    def run(self, function: Callable[[], Any]) -> Any:
        """The function's result, which means nothing if there are `short_ranks` afterwards."""
        result, ballot = None, _FINISHED
        try:
            if self._voters.size == 1:
                return function()
            with intercepting(self._intercept):
                result = function()
        except Exception as error:
            # On its way out of a hook or a future, the error that stops a process may have become any other.
            if not self.short_ranks and not self._is_out_of_memory(error):
                raise
            ballot = _OUT_OF_MEMORY_INSIDE if self._why_unguarded == _INSIDE else _OUT_OF_MEMORY
        if self._voters.size == 1:
            self.short_ranks = [0]
        with self._lock:
            while not self.short_ranks and self._close(ballot) != {_FINISHED}:
                pass
        return None if self.short_ranks else result

    def _close(self, ballot: int) -> set[int]:
        if ballot == _FINISHED:
            return set(self._vote(ballot, 0, LONGEST_ATTEMPT))
        with collective_log.Operation("attempt", "vote", "find_executable_batch_size, having run out of memory"):
            try:
                return set(self._vote(ballot, 0, UNGUARDED_WAIT if self._why_unguarded else LONGEST_ATTEMPT))
            except RuntimeError as error:
                if self._why_unguarded is None or isinstance(error, CollectiveError):
                    raise
                raise self._dead_end([self._voters.rank], self._why_unguarded) from None

    def _dead_end(self, ranks: list[int], reason: str) -> CollectiveError:
        return CollectiveError(
            f"{name_ranks(ranks)} ran out of memory {self._description}, and the others cannot be called back, "
            f"because {reason}. Pass a smaller starting_batch_size."
        )

    def _intercept(self, name: str, channel: dist.ProcessGroup, start: Callable[[], Any]) -> Any:
        thread = threading.current_thread()
        # The threads that torch starts for autograd and for callbacks appear as dummies.
        is_ours = thread is self._thread or type(thread).__name__ == "_DummyThread"
        if not is_ours or channel.size() == 1 or channel.group_name == self._channel.group_name:
            return start()
        with self._lock:
            if self._why_unguarded is None and not self.short_ranks:
                self._wait_for_members(name, channel)
            if self.short_ranks:
                raise torch.OutOfMemoryError(f"{self.news}.")
            try:
                return start()
            except RuntimeError as error:
                if self._is_out_of_memory(error):
                    self._why_unguarded = _INSIDE
                raise

    def _wait_for_members(self, name: str, channel: dist.ProcessGroup) -> None:
        handled = sys.exc_info()[1]
        if handled is not None and self._is_out_of_memory(handled):
            ballot = _OUT_OF_MEMORY  # This is a `finally` block, and the others are at some other collective.
        elif name in POINT_TO_POINT:
            ballot = _POINT_TO_POINT
        else:
            ballot = xxhash.xxh64_intdigest(channel.group_name.encode()) >> 1
        while self._why_unguarded is None and not self.short_ranks:
            if self._vote(ballot, channel.size(), timeout_of(channel))[ballot] >= channel.size():
                return

    def _vote(self, ballot: int, members: int, timeout: timedelta) -> Counter[int]:
        """How many processes have cast each ballot. All draw the same conclusions from it."""
        if timeout != self._timeout:
            dist.distributed_c10d._set_pg_timeout(timeout, self._channel)
            self._timeout = timeout
        own = torch.tensor([ballot, members], device=self._voters.host_device)
        everyones = own.new_empty((self._voters.size, 2))
        self._channel.allgather([list(everyones)], [own]).wait()
        votes = everyones.tolist()
        counts = Counter(each for each, _ in votes)
        short = [rank for rank, (each, _) in enumerate(votes) if each in (_OUT_OF_MEMORY, _OUT_OF_MEMORY_INSIDE)]
        if 0 < counts[_OUT_OF_MEMORY_INSIDE] < len(votes):
            raise self._dead_end(short, _INSIDE)
        self.short_ranks = short
        if _POINT_TO_POINT in counts:  # Its wait comes later, where nothing sees it.
            self._why_unguarded = "the function sends from one process to another"
        elif not any(each >= 0 and counts[each] >= needed for each, needed in votes):
            self._why_unguarded = self._why_unguarded or "the ranks enter their collectives in different orders"
        return counts

    @property
    def _channel(self) -> Any:
        return self._voters.cpu_group
