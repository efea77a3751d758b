"""Passes over loaders that are under way, so that a loop's other calls can tell which batch they are in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from paceline._internal.data.batch_info import BatchInfo, Snapshot
from paceline._internal.runtime.distributed import world
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.rng import RandomState

if TYPE_CHECKING:
    from paceline._internal.data.loader import PreparedLoader


class LoaderListener:
    """Is told about a loader's batches. The default ignores them."""

    def batch_begins(self, current: LoaderIteration, batch: Any) -> None:
        """The loop is about to get this batch."""

    def batch_ends(self, current: LoaderIteration, is_complete: bool) -> None:
        """The loop has asked for the next batch (`is_complete`), or has let go of the loader."""


class LoaderIteration:
    """One iteration over a loader.

    Attributes:
        ticket: Of the batch that the loop has now.
        upcoming: Of the next one, which is read ahead to find the end.
        seed: Under `global_batch_size`, the seed of this epoch.
        trained: `backward` has been called during this pass.
    """

    info: BatchInfo

    def __init__(self, loader: PreparedLoader, epoch: int, peers: Group, seed: int | None, joined: bool) -> None:
        self.loader = loader
        self.epoch = epoch
        self.peers = peers
        self.seed = seed
        self.joined = joined
        self.upcoming: BatchInfo | None = None
        self.trained = False
        self.is_closed = False
        self.batches = 0
        self.samples = 0
        self.had_repeats = False
        self.snapshot: Snapshot | None = None
        self.order_at_start: dict[str, Any] = {}
        self.random_at_start: RandomState | None = None
        self.random_before_read: RandomState | None = None
        self._needs_everyone = False
        self._owes_answer = False

    @property
    def is_last(self) -> bool:
        """Whether the loop has its last batch."""
        return self.upcoming is None or (self.upcoming.is_optional_padding and not self._needs_everyone)

    def needs_everyone(self) -> None:
        """The loop communicates, so a process without a batch must take part with a filler."""
        if not self.joined:
            self._needs_everyone = True
            self.settle()

    def admits(self, info: BatchInfo) -> bool:
        """Whether the loop gets this batch."""
        if info.padding_on_demand and not self.batches and not self.joined:
            # Nothing is known yet of what the loop does, so idle processes wait to hear from the others.
            self._owes_answer = True
            if info.is_padding:
                self.settle()
        self.batches += 1
        return not info.is_optional_padding or self._needs_everyone

    def settle(self) -> None:
        if self._owes_answer:
            self._owes_answer = False
            self._needs_everyone = self.peers.any(self._needs_everyone)


# The pass that gave the latest batch comes last.
open_passes: list[LoaderIteration] = []


def passes_of(owner: LoaderListener) -> list[LoaderIteration]:
    """The open passes of an owner's loaders, and of loaders that have none."""
    return [each for each in open_passes if each.loader.owner is owner or each.loader.owner is None]


def latest_divided_pass() -> LoaderIteration | None:
    return next((each for each in reversed(open_passes) if not each.loader.is_unsharded), None)


def _note_collective() -> bool:
    current = latest_divided_pass()
    if current is not None:
        current.needs_everyone()
    return current is not None and current.info.is_optional_padding


world.listeners.append(_note_collective)
