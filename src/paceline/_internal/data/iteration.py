"""One iteration over a prepared loader."""

from __future__ import annotations

from typing import Any, Protocol

from paceline._internal.data.batch_info import BatchInfo, Snapshot
from paceline._internal.data.origin import Origin
from paceline._internal.data.sources.base import BatchSource
from paceline._internal.runtime.active_iterations import ACTIVE_ITERATIONS, ActiveIterations
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.rng import RandomState

active_iterations: ActiveIterations[LoaderIteration] = ACTIVE_ITERATIONS


class LoaderListener:
    """Is told about a loader's batches. The default ignores them."""

    def iteration_requested(self, loader: Any, origin: Origin) -> bool:
        """The script has called `iter`. Returns False to give it no batch."""
        return True

    def iteration_begins(self, loader: Any, origin: Origin) -> None:
        """The script has asked for the first batch, and the loader has not changed yet."""

    def iteration_ends(self, current: LoaderIteration) -> None:
        """The iteration is closed, after its last batch or earlier."""

    def batch_begins(self, current: LoaderIteration, batch: Any) -> None:
        """The loop is about to get this batch."""

    def batch_ends(self, current: LoaderIteration, is_complete: bool) -> None:
        """The loop has asked for the next batch (`is_complete`), or has let go of the loader."""


class IteratedLoader(Protocol):
    """What the users of an iteration need of its `PreparedLoader`."""

    batch_source: BatchSource
    progress: Any
    number: int
    training_error: Exception | None

    @property
    def total_batch_size(self) -> int | None: ...


class LoaderIteration:
    """One iteration over a loader.

    Attributes:
        info: Describes the batch that the loop has now.
        upcoming: Describes the next one, which is read ahead to find the end.
        seed: Under `global_batch_size`, the seed of this epoch.
        trained: `backward` has been called with this iteration's batch as the one that decides the step.
        uses: How many of its batches a backward pass has followed while it was open.
        used_until: The position that follows the latest of those.
        is_continued: It goes on where a training loop of an earlier run was saved.
        is_interrupted: Another iteration over its loader has come and gone, and may have drawn from its generators.
        is_exhausted: The loop has asked for a batch after the last.
        is_epoch_given: The script has set its epoch.
        is_sampled: A backward pass has used its last batch after it was closed.
        may_reshuffle: The script leaves the epoch to the loader, as it does with a plain shuffle.
        batches: How many batches it has come to so far.
    """

    info: BatchInfo
    origin: Origin

    def __init__(self, loader: IteratedLoader, epoch: int, peers: Group, seed: int | None, joined: bool) -> None:
        self.loader = loader
        self.epoch = epoch
        self.peers = peers
        self.seed = seed
        self.joined = joined
        self.upcoming: BatchInfo | None = None
        self.trained = False
        self.uses = self.used_until = 0
        self.is_continued = self.is_exhausted = self.is_epoch_given = False
        self.is_sampled = self.is_interrupted = False
        self.may_reshuffle = False
        self.is_closed = False
        self.batches = 0
        self.samples = 0
        self.had_repeats = False
        self.snapshot: Snapshot | None = None
        self.order_at_start: dict[str, Any] = {}
        self.random_at_start: RandomState | None = None
        self.random_before_read: RandomState | None = None
        self._batches_at_use = self._first_gap = self._widest_gap = 0
        self._needs_everyone = False
        self._owes_answer = False

    @property
    def is_last(self) -> bool:
        """Whether the loop has its last batch."""
        return self.upcoming is None or (self.upcoming.is_optional_padding and not self._needs_everyone)

    @property
    def is_trained_on(self) -> bool:
        return self.trained or self.uses > 0 or self.is_continued

    @property
    def is_fetched_ahead(self) -> bool:
        """Whether the first backward pass waited for more batches than any later one, as behind a prefetcher."""
        return self._first_gap > self._widest_gap > 0

    def note_use(self) -> None:
        gap, self._batches_at_use = self.batches - self._batches_at_use, self.batches
        if not self.uses:
            self._first_gap = gap
        elif gap > self._widest_gap:
            self._widest_gap = gap
        self.uses += 1
        self.used_until = self.info.after

    @property
    def counts_as_epoch(self) -> bool:
        """Whether the next iteration gets another order, if this one is left early. Only a peek keeps the order."""
        return self.is_trained_on or self.is_sampled or (self.batches > 1 and self.may_reshuffle)

    def needs_everyone(self) -> None:
        """The loop communicates, so a rank without a batch must take part with a padding batch."""
        if not self.joined:
            self._needs_everyone = True
            if self._owes_answer:
                self.answer_idle_ranks()

    def join_collective(self) -> bool:
        self.needs_everyone()
        return not self.info.is_optional_padding

    def admits(self, info: BatchInfo) -> bool:
        """Whether the loop gets this batch."""
        if info.padding_on_demand and not self.batches and not self.joined:
            # Nothing is known yet of what the loop does, so idle ranks wait to hear from the others.
            self._owes_answer = True
            if info.is_padding:
                self.answer_idle_ranks()
        self.batches += 1
        return self._needs_everyone or not info.is_optional_padding

    def answer_idle_ranks(self) -> None:
        if self._owes_answer:
            self._owes_answer = False
            self._needs_everyone = self.peers.any(self._needs_everyone)
