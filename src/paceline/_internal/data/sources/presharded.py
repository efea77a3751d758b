"""Loaders that already give each rank its own shard."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from paceline._internal.data.batch_info import BatchInfo, InfoAndBatch
from paceline._internal.data.sharding import BatchSharder
from paceline._internal.data.sources.base import BatchSource, SourceStart


class PreshardedSource(BatchSource):
    """Passes batches through. A rank whose shard ends early gets padding batches until all have ended."""

    def __init__(self, reader: BatchSource, even_batches: bool) -> None:
        super().__init__(reader.loader, BatchSharder(even_batches=even_batches), reader.stateful)
        self.reader = reader

    def __len__(self) -> int:
        return len(self.reader)

    def forget_workers(self) -> None:
        self.reader.forget_workers()

    def open(self, start: SourceStart) -> Iterator[InfoAndBatch]:
        items = self.reader.open(start)
        return items if start.joined or start.peers.size == 1 else self._in_step(items, start)

    def _in_step(self, items: Iterator[InfoAndBatch], start: SourceStart) -> Iterator[InfoAndBatch]:
        peers = start.peers
        latest: InfoAndBatch | None = None
        for after in itertools.count(max(start.skip, start.consumed) + 1):
            item = next(items, None)
            reals = torch.zeros(peers.size, dtype=torch.int64, device="cpu")
            reals[peers.rank] = -1 if item is None else item[0].real
            active = (peers.all_reduce(reals) >= 0).nonzero().flatten().tolist()
            if not active:
                return
            is_first, latest = latest is None, item or latest
            if is_first and len(active) < peers.size:
                borrowed = peers.broadcast_object(
                    item and (dataclasses.replace(item[0], snapshot=None), item[1]), active[0]
                )
                latest = latest or borrowed
            assert latest is not None
            info: BatchInfo = dataclasses.replace(latest[0], after=after, round_real=int(reals.clamp(min=0).sum()))
            if item is None:
                info.real, info.is_padding = 0, True
            info.round_has_padding = len(active) < peers.size
            info.padding_on_demand = info.round_has_padding and start.pad and not self.sharder.even_batches
            yield info, latest[1]
