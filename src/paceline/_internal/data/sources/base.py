"""The interface of a batch source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from paceline._internal.data.batch_info import BatchInfo, InfoAndBatch, Snapshot
from paceline._internal.data.sharding import BatchSharder
from paceline._internal.runtime.distributed.group import Group

_OLD_NAMES = {"dealer": "sharder", "_persistent_engine": "_persistent_copy"}  # In pickles of version 0.1.


@dataclass
class SourceStart:
    """How one iteration over a loader is to run.

    Attributes:
        peers: The ranks that iterate together.
        seed: Set under `global_batch_size`: all randomness of the iteration derives from it.
        skip: How many of this rank's batches to leave out.
        consumed: The position up to which an earlier run got.
        step_start: The position at which the optimizer step that was then under way began.
        keep_first: Give the first batch even if it is skipped, since padding comes from it.
        pad: False to use padding batches instead of repeated samples.
        joined: Ranks may finish at different times, so they must not wait for each other.
        on_arrival: Called once, just before the first batch that is not skipped is read.
    """

    peers: Group = field(default_factory=Group)
    seed: int | None = None
    skip: int = 0
    consumed: int = 0
    step_start: int = 0
    snapshot: Snapshot | None = None
    keep_first: bool = False
    pad: bool = True
    joined: bool = False
    on_arrival: Callable[[], None] | None = None
    epoch: int = 0

    def wants(self, index: int, info: BatchInfo) -> bool:
        return index >= self.skip and info.after > self.consumed

    def arrive(self) -> None:
        callback, self.on_arrival = self.on_arrival, None
        if callback is not None:
            callback()


class BatchSource(ABC):
    """Yields one rank's batches, each with its `BatchInfo`."""

    def __init__(self, loader: DataLoader[Any], sharder: BatchSharder, stateful: bool = False) -> None:
        self.loader = loader
        self.sharder = sharder
        self.stateful = stateful
        self._persistent_copy: Any = None

    @abstractmethod
    def open(self, start: SourceStart) -> Iterator[InfoAndBatch]: ...

    @abstractmethod
    def __len__(self) -> int: ...

    def step_sizes(self, seed: int) -> list[int]:
        """The number of batches in each optimizer step, for a loader whose batch sizes vary."""
        raise TypeError("its batches vary in size, and are not known before they are read")

    def total_batches(self) -> int:
        """The length of the unprepared loader."""
        return len(self)

    def forget_workers(self) -> None:
        self._persistent_copy = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent_copy": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update((_OLD_NAMES.get(name, name), value) for name, value in state.items())

    def _loader_copy(self, build: Callable[[], Any], start: SourceStart) -> Any:
        if not self.loader.persistent_workers or not start.pad:
            loader_copy = build()
        else:
            loader_copy = self._persistent_copy = build() if self._persistent_copy is None else self._persistent_copy
        if self._takes_snapshots(start) and start.snapshot is not None:
            loader_copy.load_state_dict(start.snapshot.state)
        return loader_copy

    def _takes_snapshots(self, start: SourceStart) -> bool:
        return self.stateful
