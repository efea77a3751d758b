"""Prepared loaders and their parts."""

from paceline._internal.data.api import DataLoaderDispatcher, DataLoaderShard, prepare_data_loader, skip_first_batches
from paceline._internal.data.samplers import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler, get_sampler
from paceline._internal.data.skipping import SkipBatchSampler, SkipDataLoader

__all__ = [
    "BatchSamplerShard",
    "DataLoaderDispatcher",
    "DataLoaderShard",
    "IterableDatasetShard",
    "SeedableRandomSampler",
    "SkipBatchSampler",
    "SkipDataLoader",
    "get_sampler",
    "prepare_data_loader",
    "skip_first_batches",
]
