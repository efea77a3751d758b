"""Map-style datasets: indices are sharded, so a rank loads only what it uses."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

from torch.utils.data import DataLoader, DistributedSampler

from paceline._internal.core.errors import UsageError
from paceline._internal.core.torch_private.dataloader import iterate
from paceline._internal.data.batch_info import BatchInfo, InfoAndBatch, Snapshot
from paceline._internal.data.batch_slicing import count_rows
from paceline._internal.data.loader_copies import (
    CollateTagged,
    Request,
    RequestedSamples,
    SamplerProxy,
    has_own_iteration,
    variant,
)
from paceline._internal.data.sampler_state import Order, agreed_draws, seeded_draws
from paceline._internal.data.samplers import BatchSamplerShard, sampler_chain
from paceline._internal.data.sharding import BatchSharder, SourceBatch, source_batches
from paceline._internal.data.sources.base import BatchSource, SourceStart
from paceline._internal.runtime import rng


class MapStyleSource(BatchSource):
    def __init__(self, loader: DataLoader[Any], sharder: BatchSharder, stateful: bool = False) -> None:
        super().__init__(loader, sharder, stateful)
        chain = sampler_chain(loader)
        self._batched = loader.batch_sampler is not None
        self._sampler: Iterable[Any] = chain[0]
        self._is_unpredictable = Order(loader).may_draw_global_randomness
        self._own_sharding = next((link for link in chain if type(link) is DistributedSampler), None)

    def __len__(self) -> int:
        if self.sharder.step_samples is None and isinstance(self.sharder, BatchSamplerShard):
            return len(self.sharder)
        return self.sharder.count(self.total_batches())

    def total_batches(self) -> int:
        return len(cast(Sized, self._sampler))

    def step_sizes(self, seed: int) -> list[int]:
        self.total_batches()  # A sampler without a length may never end.
        with rng.preserved():
            return [len(step) for step in self.sharder.steps(self._source_batches(SourceStart(seed=seed)))]

    def open(self, start: SourceStart) -> Iterator[InfoAndBatch]:
        is_tagged = self._arrives_out_of_order
        is_wrapped = is_tagged or start.seed is not None
        loader_copy = self._loader_copy(lambda: self._build(is_wrapped, is_tagged), start)
        infos: collections.deque[BatchInfo] = collections.deque()
        proxy = loader_copy.sampler if loader_copy.batch_sampler is None else loader_copy.batch_sampler
        proxy.requests = self._requests(start, infos, is_wrapped, is_tagged)
        takes_snapshots = self._takes_snapshots(start)
        for batch in iterate(loader_copy):
            if not infos:
                raise self._miscount()
            info = infos.popleft()
            if is_tagged:
                # The position says how many batches have come, whichever they were.
                batch.tag.after = info.after
                info, batch = batch
            if not self._batched:
                info.size = count_rows(batch)
                info.real *= info.size
            if takes_snapshots:
                info.snapshot = Snapshot(info.after, loader_copy.state_dict())
            yield info, batch
        if infos:
            raise self._miscount()

    @property
    def _arrives_out_of_order(self) -> bool:
        loader = self.loader
        return bool(loader.num_workers and not loader.in_order and not has_own_iteration(loader))

    def _takes_snapshots(self, start: SourceStart) -> bool:
        return self.stateful and start.seed is None and not self._arrives_out_of_order

    def _build(self, is_wrapped: bool, is_tagged: bool) -> Any:
        if not is_wrapped:
            replaced = "batch_sampler" if self._batched else "sampler"
            return variant(self.loader, self.stateful, **{replaced: SamplerProxy()})
        return variant(
            self.loader,
            dataset=RequestedSamples(self.loader.dataset, _batched=self._batched),
            sampler=SamplerProxy(),
            batch_sampler=None,
            collate_fn=CollateTagged(self.loader.collate_fn) if is_tagged else self.loader.collate_fn,
        )

    def _requests(
        self, start: SourceStart, infos: collections.deque[BatchInfo], is_wrapped: bool, is_tagged: bool
    ) -> Iterator[Any]:
        own_real = self._real_samples_of_own_shard()
        for index, (info, indices) in enumerate(self.sharder.shard_batches(self._source_batches(start), start.pad)):
            if own_real is not None:
                info.real = max(0, min(info.size, own_real))
                own_real -= info.size
                if not start.pad:
                    indices, info.is_padding = indices[: info.real or None], not info.real
                    info.size = len(indices)
            if start.wants(index, info):
                start.arrive()
            elif index or not start.keep_first:
                continue
            infos.append(info)
            indices = indices if self._batched else indices[0]
            if is_wrapped:
                seed = None if start.seed is None else rng.derive_seed(start.seed, "read", info.position)
                indices = Request(indices, seed, info if is_tagged else None)
            yield indices

    def _source_batches(self, start: SourceStart) -> Iterator[SourceBatch]:
        batches = self._sampler
        if self._is_unpredictable and start.seed is not None:
            batches = seeded_draws(batches, rng.derive_seed(start.seed, "order"))
        elif self._is_unpredictable and self.sharder.num_processes > 1 and start.peers.size > 1:
            batches = agreed_draws(batches, start.peers)
        return source_batches(batches if self._batched else ([index] for index in batches))

    def _real_samples_of_own_shard(self) -> int | None:
        """A `DistributedSampler` repeats samples to give all ranks as many."""
        sampler = self._own_sharding
        if sampler is None or sampler.num_replicas == 1:
            return None
        return len(range(sampler.rank, len(cast(Sized, sampler.dataset)), sampler.num_replicas))

    def _miscount(self) -> UsageError:
        return UsageError(
            f"{type(self.loader).__name__} does not yield one batch for each entry of its batch sampler, so it cannot "
            "be sharded over ranks. Prepare a plain DataLoader, and wrap the result."
        )
