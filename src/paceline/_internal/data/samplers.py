"""Samplers and datasets that give one rank its shard."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from paceline._internal.data.batch_info import InfoAndBatch
from paceline._internal.data.sharding import BatchSharder, chunks, source_batches


class SeedableRandomSampler(RandomSampler):
    """A `RandomSampler` whose order is a function of `data_seed + epoch`.

    Args:
        *args: Arguments of `RandomSampler`.
        data_seed: The seed. The default is torch's.
        **kwargs: Arguments of `RandomSampler`.
    """

    def __init__(self, *args: Any, data_seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial_seed = torch.initial_seed() if data_seed is None else data_seed
        self.epoch = 0

    def __iter__(self) -> Iterator[int]:
        self.generator = torch.Generator().manual_seed((self.initial_seed + self.epoch) % 2**64)
        yield from super().__iter__()
        self.epoch = type(self.epoch)(self.epoch + 1)  # The type tells a loader who has set the epoch.

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch comes next.

        Args:
            epoch: Its number, from 0.
        """
        self.epoch = epoch


class BatchSamplerShard(BatchSharder, BatchSampler):
    """One rank's shard of a batch sampler.

    Args:
        batch_sampler: Gives the batches of indices for all ranks.
        num_processes: The number of shards.
        process_index: The shard to take.
        split_batches: Whether to cut each batch into one part per rank, instead of giving whole batches to the ranks in
            turn.
        even_batches: Whether to fill the last batches with samples from the epoch's start, so that all ranks get as
            many.
    """

    def __init__(
        self,
        batch_sampler: Iterable[Any],
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
        even_batches: bool = True,
    ) -> None:
        batch_size = getattr(batch_sampler, "batch_size", None)
        drop_last = getattr(batch_sampler, "drop_last", False)
        super().__init__(num_processes, process_index, batch_size, drop_last, split_batches, even_batches)
        self.batch_sampler = batch_sampler

    def __getattr__(self, name: str) -> Any:
        if name == "batch_sampler" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.batch_sampler, name)

    @property
    def total_length(self) -> int:
        """The number of batches over all ranks."""
        return len(cast(Sized, self.batch_sampler))

    def __len__(self) -> int:
        sampler = getattr(self.batch_sampler, "sampler", None)
        knows_last = self.split_batches and self.batch_size and not self.drop_last and isinstance(sampler, Sized)
        return self.count(self.total_length, len(cast(Sized, sampler)) % self.batch_size if knows_last else None)

    def __iter__(self) -> Iterator[list[int]]:
        return (
            indices
            for info, indices in self.shard_batches(source_batches(self.batch_sampler))
            if not info.is_optional_padding
        )


class IterableDatasetShard(BatchSharder, IterableDataset[Any]):
    """One rank's shard of an iterable dataset, which every rank reads whole.

    Args:
        dataset: Gives the samples for all ranks.
        batch_size: The batch size of the loader that will read this shard.
        drop_last: Whether to drop the last samples if they do not fill a batch on every rank.
        num_processes: The number of shards.
        process_index: The shard to take.
        split_batches: Whether to cut each batch into one part per rank, instead of giving whole batches to the ranks in
            turn.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        batch_size: int = 1,
        drop_last: bool = False,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
    ) -> None:
        super().__init__(num_processes, process_index, batch_size, drop_last, split_batches)
        self.dataset = dataset

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def set_epoch(self, epoch: int) -> None:
        """Tell the dataset which epoch comes next, if it has `set_epoch`.

        Args:
            epoch: Its number, from 0.
        """
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        batches = len(cast(Sized, self.dataset)) / self.batch_size
        rounds = self.count(math.floor(batches) if self.drop_last else math.ceil(batches))
        return int(rounds * self.batch_size * self.batches_per_round // self.num_processes)

    def __iter__(self) -> Iterator[Any]:
        return (sample for info, samples in self.rank_batches() if not info.is_optional_padding for sample in samples)

    def rank_batches(self, pad: bool = True) -> Iterator[InfoAndBatch]:
        batches = chunks(self.dataset, self.batch_size)
        return self.shard_batches(
            source_batches(b for b in batches if not self.drop_last or len(b) == self.batch_size), pad
        )


def sampler_chain(loader: Any) -> list[Any]:
    """A loader's batch sampler and every sampler inside it, outermost first."""
    chain: list[Any] = []
    link = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    while link is not None and not any(link is seen for seen in chain):
        chain.append(link)
        inner = getattr(link, "batch_sampler", None)
        link = inner if inner is not None else getattr(link, "sampler", None)
    return [link for link in chain if not isinstance(link, BatchSamplerShard)]


def get_sampler(dataloader: Any) -> Any:
    """The sampler that decides a loader's order.

    Args:
        dataloader: A loader, prepared or not.
    """
    return sampler_chain(dataloader)[-1]
