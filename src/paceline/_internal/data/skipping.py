"""Leaving out the first batches of a batch sampler or a dataset."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from paceline._internal.core.kwargs_handlers import DataLoaderConfiguration
from paceline._internal.data.api import shard_loader
from paceline._internal.data.iteration import LoaderListener
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.prepare import ShardingSpec


class SkipBatchSampler(BatchSampler):
    """Another batch sampler, without its first batches.

    Args:
        batch_sampler: The whole batch sampler.
        skip_batches: How many batches to leave out, in every epoch.
    """

    def __init__(self, batch_sampler: Any, skip_batches: int = 0) -> None:
        self.batch_sampler, self.skip_batches = batch_sampler, skip_batches

    @property
    def total_length(self) -> int:
        """The number of batches, with those that are left out."""
        return len(self.batch_sampler)

    def __len__(self) -> int:
        return max(0, self.total_length - self.skip_batches)

    def __iter__(self) -> Iterator[list[int]]:
        return itertools.islice(self.batch_sampler, self.skip_batches, None)


class SkipDataLoader(PreparedLoader):
    """A `DataLoader` that leaves out its first batches, as `skip_first_batches` makes one.

    Args:
        dataset: The dataset to load.
        skip_batches: How many batches to leave out.
        use_stateful_dataloader: Whether to read through torchdata, so that a dataset's own state is saved.
        **kwargs: Arguments of `DataLoader`.
    """

    def __init__(
        self, dataset: Any, skip_batches: int = 0, use_stateful_dataloader: bool = False, **kwargs: Any
    ) -> None:
        config = DataLoaderConfiguration(dispatch_batches=False, use_stateful_dataloader=use_stateful_dataloader)
        whole = ShardingSpec(0, 1, config, already_sharded=False)
        loader = shard_loader(
            DataLoader(dataset, **kwargs), whole, None, None, owner=LoaderListener(), is_unsharded=True
        )
        vars(self).update(vars(loader), skip_batches=skip_batches)
