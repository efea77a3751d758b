"""Loaders that already give each process its own share."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from paceline._internal.data.batch_info import BatchInfo, Deal
from paceline._internal.data.sharding import BatchSharder
from paceline._internal.data.sources.base import BatchSource, SourceStart


class PreshardedSource(BatchSource):
    """Passes batches through. A process whose share ends early gets fillers until all have ended."""

    def __init__(self, reader: BatchSource, even_batches: bool) -> None:
        super().__init__(reader.loader, BatchSharder(even_batches=even_batches), reader.stateful)
        self.reader = reader

    def __len__(self) -> int:
        return len(self.reader)

    def forget_workers(self) -> None:
        self.reader.forget_workers()

    def open(self, start: SourceStart) -> Iterator[Deal]:
        deals = self.reader.open(start)
        return deals if start.joined or start.peers.size == 1 else self._in_step(deals, start)

    def _in_step(self, deals: Iterator[Deal], start: SourceStart) -> Iterator[Deal]:
        peers = start.peers
        latest: Deal | None = None
        for after in itertools.count(max(start.skip, start.consumed) + 1):
            deal = next(deals, None)
            reals = torch.zeros(peers.size, dtype=torch.int64)
            reals[peers.rank] = -1 if deal is None else deal[0].real
            active = (peers.all_reduce(reals) >= 0).nonzero().flatten().tolist()
            if not active:
                return
            is_first, latest = latest is None, deal or latest
            if is_first and len(active) < peers.size:
                borrowed = peers.broadcast_object(
                    deal and (dataclasses.replace(deal[0], snapshot=None), deal[1]), active[0]
                )
                latest = latest or borrowed
            assert latest is not None
            ticket: BatchInfo = dataclasses.replace(latest[0], after=after, round_real=int(reals.clamp(min=0).sum()))
            if deal is None:
                ticket.real, ticket.filler = 0, True
            ticket.round_has_filler = len(active) < peers.size
            ticket.fillers_on_demand = ticket.round_has_filler and start.pad and not self.dealer.even_batches
            yield ticket, latest[1]
