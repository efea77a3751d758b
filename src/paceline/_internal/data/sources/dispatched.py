"""Sharding batches after they are read: by the main rank for all, or by each rank for itself."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe

from paceline._internal.core.errors import CollectiveError
from paceline._internal.core.nested import concatenate, leaves, recursively_apply
from paceline._internal.data.batch_info import InfoAndBatch
from paceline._internal.data.loader_copies import variant
from paceline._internal.data.sharding import BatchSharder, GlobalBatch, SourceBatch
from paceline._internal.data.sources.base import BatchSource, SourceStart
from paceline._internal.data.sources.iterable import arrives_in_order
from paceline._internal.data.stream_agreement import (
    Sketch,
    StreamAgreement,
    StreamIteration,
    sketching,
    with_own_generators,
)
from paceline._internal.data.stream_inspection import sharding_marks, warn_if_self_sharded
from paceline._internal.runtime import rng

SliceFunction = Callable[..., Any]


class CollatedSource(BatchSource):
    """Every rank reads every batch, and keeps its own."""

    agreement: StreamAgreement | None = None

    def __init__(self, reader: BatchSource, sharder: BatchSharder, slice_fn: SliceFunction | None = None) -> None:
        super().__init__(reader.loader, sharder, reader.stateful)
        self.reader = reader
        self.slice_fn = slice_fn

    def __len__(self) -> int:
        return self.sharder.count(len(self.reader))

    def total_batches(self) -> int:
        return len(self.reader)

    def step_sizes(self, seed: int) -> list[int]:
        if self.loader.batch_sampler is None:
            return super().step_sizes(seed)
        self.reader.sharder.step_samples = self.sharder.step_samples
        try:
            return self.reader.step_sizes(seed)
        finally:
            self.reader.sharder.step_samples = None

    def forget_workers(self) -> None:
        self.reader.forget_workers()

    def open(self, start: SourceStart) -> Iterator[InfoAndBatch]:
        return (self._item_for(each, self.sharder.process_index) for each in self._rounds(start))

    def _rounds(self, start: SourceStart) -> Iterator[GlobalBatch]:
        in_steps = self.sharder.step_samples is not None
        stride = self.sharder.batches_per_round
        restart = start.step_start if in_steps else max(start.skip, start.consumed // stride) * stride
        needs_head = self.sharder.pads and self.sharder.even_batches and self.sharder.num_processes > 1
        reading = dataclasses.replace(start, skip=0, consumed=restart, keep_first=needs_head)
        batches = (SourceBatch(batch, t.size, t.position, t.snapshot) for t, batch in self._read(reading))
        head = list(itertools.islice(batches, 1))
        wanted = (batch for batch in itertools.chain(head, batches) if batch.position >= restart)
        rounds = self.sharder.rounds(wanted, start.pad, head)
        if in_steps:
            rounds = itertools.islice(rounds, start.skip, None)
        return (each for each in rounds if each.last.position >= start.consumed)

    def _read(self, start: SourceStart) -> Iterator[InfoAndBatch]:
        if self.agreement is None or start.peers.size == 1:
            yield from self.reader.open(start)
            return
        iteration = self.agreement.begin(start.peers, start.epoch, self.sharder.process_index)
        # Under `global_batch_size` the reader seeds every batch.
        items = self._read_as_main_rank(start, iteration) if start.seed is None else self.reader.open(start)
        sketches: list[Sketch] = []
        every = self.agreement.check_every if arrives_in_order(self.loader) else 0
        for item in sketching(items, every, sketches, operator.itemgetter(1)):
            iteration.check(sketches)
            yield item
        iteration.check([], is_end=True)

    def _read_as_main_rank(self, start: SourceStart, iteration: StreamIteration) -> Iterator[InfoAndBatch]:
        def arrive() -> None:
            start.arrive()
            rng.restore(iteration.main_ranks("arrival", rng.capture()))

        if (generator := self.loader.generator) is not None:
            generator.set_state(iteration.main_ranks("loader", generator.get_state()))
        # A resumed run without a snapshot reads all again, which brings the generators to where they were.
        reading = dataclasses.replace(start, on_arrival=None if start.snapshot is None else arrive)
        return with_own_generators(lambda: self.reader.open(reading), iteration.main_ranks("generators", rng.capture()))

    def _item_for(self, global_batch: GlobalBatch, rank: int) -> InfoAndBatch:
        info, batch = global_batch.for_rank(rank, self.sharder.num_processes)
        if self.slice_fn is not None:
            offset = sum(part.size for part in global_batch.parts[: info.position - global_batch.first])
            batch = self.slice_fn(
                concatenate([part.content for part in global_batch.parts]),
                slice(offset, offset + info.size),
                process_index=rank,
                num_processes=self.sharder.num_processes,
            )
        return info, batch


class DispatchedSource(CollatedSource):
    """The main rank reads every batch, and sends the others theirs.

    Attributes:
        may_shard_itself: The dataset is a stream, and nobody has said or looked whether it does.
    """

    may_shard_itself = False

    def open(self, start: SourceStart) -> Iterator[InfoAndBatch]:
        if start.peers.size == 1:
            return super().open(start)
        # Ranks that hold parts of one model get the same shard of the data.
        dataset, looks, self.may_shard_itself = self.loader.dataset, self.may_shard_itself, False
        own = self.sharder.process_index, sharding_marks(dataset) if looks else {}
        everyones = start.peers.all_gather_object("the start of a dispatched loader", own)
        if looks:
            warn_if_self_sharded(dataset, everyones)
        ranks = [shard for shard, _ in everyones]
        return self._send(start, ranks) if start.peers.rank == 0 else self._receive(start)

    def _send(self, start: SourceStart, ranks: list[int]) -> Iterator[InfoAndBatch]:
        for own, *rest in self._guarded(start, ranks):
            others = [(dataclasses.replace(info, snapshot=None), _compact(batch)) for info, batch in rest]
            start.peers.scatter_object([None, *others])
            yield own
        start.peers.scatter_object([None] * len(ranks))

    def _guarded(self, start: SourceStart, ranks: list[int]) -> Iterator[list[InfoAndBatch]]:
        try:
            for each in self._rounds(start):
                yield [self._item_for(each, rank) for rank in ranks]
        except Exception as error:
            start.peers.scatter_object([f"{type(error).__name__}: {error}"] * len(ranks))
            raise

    def _receive(self, start: SourceStart) -> Iterator[InfoAndBatch]:
        # Starting a loader draws one seed. Drawing it here too keeps equally seeded ranks equal.
        torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
        self._join_iter()
        message: Any
        while (message := start.peers.scatter_object(None)) is not None:
            if isinstance(message, str):
                raise CollectiveError(f"The main rank failed to read a batch: {message}")
            yield message

    def _join_iter(self) -> None:
        """A stream's `iter` may be a collective. Nothing is read, and this rank need not have the data."""
        dataset = self.loader.dataset
        if isinstance(dataset, IterDataPipe) or (isinstance(dataset, IterableDataset) and not self.loader.num_workers):
            with rng.preserved(), contextlib.suppress(Exception):
                iter(variant(self.loader, generator=None, num_workers=0, persistent_workers=False, timeout=0))


def _compact(batch: Any) -> Any:
    """Pickling a view would send all that it is a view of."""

    def is_view(leaf: object) -> bool:
        if not isinstance(leaf, torch.Tensor) or leaf.layout is not torch.strided:
            return False
        return leaf.untyped_storage().nbytes() > leaf.nbytes

    return recursively_apply(torch.clone, batch, test_type=is_view) if any(map(is_view, leaves(batch))) else batch
