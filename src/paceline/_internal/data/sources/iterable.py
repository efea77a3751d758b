"""Iterable datasets."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterDataPipe

from paceline._internal.core.torch_private.dataloader import iterate
from paceline._internal.data.batch_info import BatchInfo, InfoAndBatch, Snapshot
from paceline._internal.data.batch_slicing import count_rows
from paceline._internal.data.loader_copies import (
    CollateCounted,
    CollateTagged,
    SeededStream,
    ShardedStream,
    has_own_iteration,
    variant,
)
from paceline._internal.data.samplers import IterableDatasetShard
from paceline._internal.data.sharding import BatchSharder
from paceline._internal.data.sources.base import BatchSource, SourceStart
from paceline._internal.data.stream_agreement import StreamAgreement, StreamIteration
from paceline._internal.runtime import rng


class IterableSource(BatchSource):
    """Every batch of a stream."""

    def __init__(self, loader: DataLoader[Any], stateful: bool = False) -> None:
        super().__init__(loader, BatchSharder(batch_size=loader.batch_size, drop_last=loader.drop_last), stateful)
        self._is_counted = loader.batch_size is not None and not has_own_iteration(loader)

    def __len__(self) -> int:
        return len(variant(self.loader))

    def open(self, start: SourceStart) -> Iterator[InfoAndBatch]:
        if start.keep_first and start.snapshot is not None and self._takes_snapshots(start):
            yield from itertools.islice(self.open(SourceStart(pad=False)), 1)
        loader_copy = self._loader_copy(lambda: self._build(start), start)
        seed = None if start.seed is None else rng.derive_seed(start.seed, "read")
        if seed is not None and isinstance(loader_copy.dataset, SeededStream):
            loader_copy.dataset._seed.fill_(seed)
        takes_snapshots = self._takes_snapshots(start)
        first = start.snapshot.position if takes_snapshots and start.snapshot else 0
        if seed is not None:
            rng.reseed(seed)
        batches = iterate(loader_copy)
        for position in itertools.count(first):
            is_wanted = position >= max(start.skip, start.consumed)
            if is_wanted:
                start.arrive()
            if seed is not None:
                rng.reseed(rng.derive_seed(seed, position))
            try:
                batch = next(batches)
            except StopIteration:
                return
            if is_wanted or (start.keep_first and position == 0):
                size, batch = batch if self._is_counted else (count_rows(batch), batch)
                snapshot = Snapshot(position + 1, loader_copy.state_dict()) if takes_snapshots else None
                yield BatchInfo(size, size, position, position + 1, size, snapshot=snapshot), batch

    def _seeds_in_workers(self, start: SourceStart) -> bool:
        # torch seeds and shards a DataPipe in the workers only if it sees one.
        is_pipe = isinstance(self.loader.dataset, IterDataPipe)
        return start.seed is not None and self.loader.num_workers > 0 and not is_pipe

    def _takes_snapshots(self, start: SourceStart) -> bool:
        return self.stateful and not self._seeds_in_workers(start)

    def _build(self, start: SourceStart) -> Any:
        settings: dict[str, Any] = {"collate_fn": CollateCounted(self.loader.collate_fn)} if self._is_counted else {}
        if self._seeds_in_workers(start):
            size = self.loader.batch_size or 1
            settings["dataset"] = SeededStream(self.loader.dataset, _seed=_shared_seed(), _batch_size=size)
        return variant(self.loader, self._takes_snapshots(start), **settings)


class ShardedIterableSource(BatchSource):
    """Every rank reads all samples, and collates its own."""

    sharder: IterableDatasetShard
    agreement: StreamAgreement | None = None

    def __len__(self) -> int:
        return self.sharder.count(self.total_batches())

    def total_batches(self) -> int:
        return len(variant(self.loader, dataset=self.sharder.dataset))

    def open(self, start: SourceStart) -> Iterator[InfoAndBatch]:
        stride = self.sharder.batches_per_round
        skipped = max(start.skip, start.consumed // stride)
        batches = self._read(self._loader_copy(lambda: self._build(start.pad), start), start)
        for _ in itertools.islice(batches, skipped):
            pass
        start.arrive()
        for index, (info, batch) in enumerate(batches, start=skipped):
            # Each worker has numbered its own batches from zero.
            info.after = (index + 1) * stride
            yield info, batch

    def _read(self, loader_copy: Any, start: SourceStart) -> Iterator[InfoAndBatch]:
        if self.agreement is None or start.peers.size == 1:
            return ((info, batch) for (info, _), batch in iterate(loader_copy))
        iteration = self.agreement.begin(start.peers, start.epoch, self.sharder.process_index)
        stream = loader_copy.dataset
        if self.loader.num_workers:
            seed = _next_worker_seed(self.loader)
            # Persistent workers are given no new seed.
            seed = rng.derive_seed(seed, start.epoch) if self.loader.persistent_workers else seed
            stream._seed.fill_(iteration.main_ranks("seed", seed))
        batches = iterate(loader_copy)
        if not self.loader.num_workers:
            vars(stream)["_generators"] = iteration.main_ranks("generators", rng.capture())
        return _checked(batches, iteration)

    def _build(self, pad: bool) -> Any:
        loader, agreement = self.loader, self.agreement
        stream = ShardedStream(
            self.sharder.dataset,
            _shard=self.sharder,
            _pad=pad,
            _check_every=agreement.check_every if agreement and arrives_in_order(loader) else 0,
            _generators=None,
            _seed=_shared_seed() if agreement and loader.num_workers else None,
        )
        return variant(loader, dataset=stream, batch_sampler=None, collate_fn=CollateTagged(loader.collate_fn))


def arrives_in_order(loader: DataLoader[Any]) -> bool:
    return bool(loader.in_order or not loader.num_workers)


def _checked(batches: Iterator[Any], iteration: StreamIteration) -> Iterator[InfoAndBatch]:
    for (info, sketches), batch in batches:
        iteration.check(sketches)
        yield info, batch
    iteration.check([], is_end=True)


def _shared_seed() -> torch.Tensor:
    seed: torch.Tensor = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
    return seed


def _next_worker_seed(loader: DataLoader[Any]) -> int:
    """What torch is about to draw for the workers, so that equally seeded ranks get the order that they would alone."""
    generator = torch.Generator()
    generator.set_state((loader.generator or torch.default_generator).get_state())
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))
