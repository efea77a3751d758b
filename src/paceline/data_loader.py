"""Prepared loaders and their parts."""

from paceline._internal.data.api import DataLoaderDispatcher, DataLoaderShard, prepare_data_loader, skip_first_batches
from paceline._internal.data.samplers import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler

__all__ = [
    "BatchSamplerShard",
    "DataLoaderDispatcher",
    "DataLoaderShard",
    "IterableDatasetShard",
    "SeedableRandomSampler",
    "prepare_data_loader",
    "skip_first_batches",
]
