"""Choosing how a loader is sharded."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, IterDataPipe, RandomSampler

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.kwargs_handlers import DataLoaderConfiguration
from paceline._internal.core.settings import Resolved, conflict
from paceline._internal.core.settings.training import REPLICA_CHECK_EVERY
from paceline._internal.core.torch_private.dataloader import given_num_samples
from paceline._internal.data.batch_slicing import CollatedBatchSharder
from paceline._internal.data.loader_copies import has_own_iteration, is_stateful, variant
from paceline._internal.data.samplers import (
    BatchSamplerShard,
    IterableDatasetShard,
    SeedableRandomSampler,
    sampler_chain,
)
from paceline._internal.data.sharding import BatchSharder
from paceline._internal.data.sources.base import BatchSource
from paceline._internal.data.sources.dispatched import CollatedSource, DispatchedSource, SliceFunction
from paceline._internal.data.sources.iterable import IterableSource, ShardedIterableSource
from paceline._internal.data.sources.map_style import MapStyleSource
from paceline._internal.data.sources.presharded import PreshardedSource
from paceline._internal.data.stream_agreement import StreamAgreement
from paceline._internal.data.stream_inspection import needs_every_rank, shards_by_filter
from paceline._internal.runtime.distributed.group import Group

_KEEP_ORIGINAL_ORDER = "Remove it: global_batch_size shards the batches itself."


@dataclass
class ShardingSpec:
    """Everything that decides how one loader is sharded.

    Attributes:
        peers: The ranks that prepare this loader together.
        global_batch_size: If set, shard whole optimizer steps, with seeded randomness.
        evaluation_mode: Under `global_batch_size`, shard without regard to steps.
        already_sharded: Whether the loader gives each rank its own shard. None: find out.
        check_every: `replica_check_every`, if it was given in code.
    """

    rank: int
    size: int
    config: DataLoaderConfiguration = field(default_factory=DataLoaderConfiguration)
    peers: Group = field(default_factory=Group)
    slice_fn: SliceFunction | None = None
    global_batch_size: Resolved[Any] | None = None
    evaluation_mode: bool = False
    already_sharded: bool | None = None
    check_every: int | None = None


def build_source(original: DataLoader[Any], spec: ShardingSpec) -> BatchSource:
    source, dataset = _choose_source(original, spec), original.dataset
    if spec.peers.size > 1 and spec.size > 1:
        may_shard_itself = spec.already_sharded is None and isinstance(dataset, IterableDataset)
        if isinstance(source, DispatchedSource):
            source.may_shard_itself = may_shard_itself
        elif isinstance(source, (CollatedSource, ShardedIterableSource)):
            every = REPLICA_CHECK_EVERY.resolve(spec.check_every).value if isinstance(dataset, IterableDataset) else 0
            source.agreement = StreamAgreement(every, dataset if may_shard_itself else None)
    return source


def _choose_source(original: DataLoader[Any], spec: ShardingSpec) -> BatchSource:
    if getattr(original, "next_iter_state", None) is not None:
        raise SettingError("This loader has had a state loaded. Prepare it first, and load the state into the result.")
    config, uses_global_batch = spec.config, spec.global_batch_size is not None
    stateful = config.use_stateful_dataloader or is_stateful(original)
    if config.use_stateful_dataloader and has_own_iteration(original) and not is_stateful(original):
        raise UnsupportedError(
            f"use_stateful_dataloader=True would bypass {type(original).__name__}.__iter__. "
            "Derive that class from torchdata's StatefulDataLoader."
        )
    loader = variant(original)
    variant(loader, stateful)  # Fails now, rather than at the first batch, if torchdata is missing.
    is_stream = isinstance(loader.dataset, IterableDataset)
    is_sharded = _shards_itself(loader, spec) if spec.already_sharded is None else spec.already_sharded
    if uses_global_batch:
        _refuse_contradictions(loader, spec, is_sharded)
    if is_sharded and config.dispatch_batches:
        raise conflict("dispatch_batches=True", "a loader that is already sharded", "Use one or the other.")
    dispatches = config.dispatch_batches
    if dispatches is None:
        dispatches = is_stream and not is_sharded and not (spec.peers.size > 1 and needs_every_rank(loader))
    if spec.slice_fn is not None and not dispatches:
        raise SettingError("slice_fn_for_dispatch is used only when dispatching. Pass dispatch_batches=True too.")
    if not is_stream:
        _fix_shuffle(loader, spec, is_shared=spec.size > 1 and not dispatches and not is_sharded)

    if is_sharded:
        reader = _reader(loader, stateful)
        has_equal_shards = any(type(link) is DistributedSampler for link in sampler_chain(loader))
        return reader if has_equal_shards else PreshardedSource(reader, config.even_batches)
    cuts_whole_items = config.split_batches and spec.size > 1 and loader.batch_sampler is None and not is_stream
    if dispatches or cuts_whole_items or (uses_global_batch and (is_stream or loader.batch_sampler is None)):
        reader = _reader(loader, stateful)
        sharder = _sharder(CollatedBatchSharder, reader.sharder, spec)
        return (DispatchedSource if dispatches else CollatedSource)(reader, sharder, spec.slice_fn)
    if is_stream:
        return _stream_source(loader, spec, stateful)
    if loader.batch_sampler is None:
        return MapStyleSource(loader, _sharder(BatchSharder, BatchSharder(), spec), stateful)
    shard = BatchSamplerShard(loader.batch_sampler, spec.size, spec.rank, config.split_batches, config.even_batches)
    return MapStyleSource(variant(loader, batch_sampler=shard), shard, stateful)


def shard_in_steps(batch_source: BatchSource, spec: ShardingSpec) -> SettingError | None:
    """Apply `global_batch_size`. Returns why the loader cannot be trained on, if it cannot."""
    setting, sharder = spec.global_batch_size, batch_source.sharder
    assert setting is not None
    sharder.pads = False
    if spec.evaluation_mode:
        return conflict("Training on a loader prepared with evaluation_mode=True", setting, "Prepare it without that.")
    if sharder.batch_size and setting.value % sharder.batch_size:
        return conflict(
            f"The loader's batch_size={sharder.batch_size}",
            setting,
            "A step is made of whole batches, so use a batch size that divides it. "
            "A loader that is only for evaluation can have any: prepare it with, or after, the training loader.",
        )
    sharder.step_samples = setting.value
    return None


def _sharder(kind: Callable[..., BatchSharder], source: BatchSharder, spec: ShardingSpec) -> BatchSharder:
    config = spec.config
    return kind(spec.size, spec.rank, source.batch_size, source.drop_last, config.split_batches, config.even_batches)


def _reader(loader: DataLoader[Any], stateful: bool) -> BatchSource:
    """Every batch of the loader, as it is."""
    if isinstance(loader.dataset, IterableDataset):
        return IterableSource(loader, stateful)
    sampler = loader.batch_sampler
    sharder = BatchSharder(
        batch_size=getattr(sampler, "batch_size", None), drop_last=getattr(sampler, "drop_last", False)
    )
    return MapStyleSource(loader, sharder, stateful)


def _stream_source(loader: DataLoader[Any], spec: ShardingSpec, stateful: bool) -> BatchSource:
    config, dataset = spec.config, loader.dataset
    if spec.size == 1:
        return IterableSource(loader, stateful)
    if _is_hub_stream(dataset) and not config.split_batches and getattr(dataset, "num_shards", 0) >= spec.size:
        own = dataset.shard(num_shards=spec.size, index=spec.rank)  # type: ignore[attr-defined]
        return PreshardedSource(IterableSource(variant(loader, dataset=own), stateful), config.even_batches)
    if loader.batch_size is None or has_own_iteration(loader) or stateful or isinstance(dataset, IterDataPipe):
        reader = IterableSource(loader, stateful)
        return CollatedSource(reader, _sharder(CollatedBatchSharder, reader.sharder, spec))
    assert isinstance(dataset, IterableDataset)
    shard = IterableDatasetShard(
        dataset, loader.batch_size, loader.drop_last, spec.size, spec.rank, config.split_batches
    )
    shard.even_batches = config.even_batches
    return ShardedIterableSource(variant(loader, dataset=shard), shard)


def _is_hub_stream(dataset: object) -> bool:
    return any(cls.__module__ == "datasets.iterable_dataset" for cls in type(dataset).__mro__)


def _shards_itself(loader: DataLoader[Any], spec: ShardingSpec) -> bool:
    if spec.peers.size > 1 and shards_by_filter(loader.dataset):
        if spec.size != spec.peers.size:
            raise UnsupportedError(
                "torch shards a DataPipe's sharding_filter over all ranks, and ranks that hold parts of one model need "
                "the same batches. Remove the filter."
            )
        return True
    sharders: Sequence[Any] = [loader.batch_sampler, loader.dataset, *sampler_chain(loader)]
    return any(
        (isinstance(each, DistributedSampler) and each.num_replicas > 1)
        or (isinstance(each, BatchSharder) and each.num_processes > 1)
        # This is what datasets' `split_dataset_by_node` leaves on a stream.
        or (_is_hub_stream(each) and getattr(getattr(each, "_distributed", None), "world_size", 1) > 1)
        for each in sharders
    )


def _refuse_contradictions(loader: DataLoader[Any], spec: ShardingSpec, is_sharded: bool) -> None:
    setting, config = spec.global_batch_size, spec.config
    if config.split_batches:
        raise conflict("split_batches=True", setting, _KEEP_ORIGINAL_ORDER)
    if not config.even_batches:
        raise conflict("even_batches=False", setting, "Remove it: under global_batch_size no sample is repeated.")
    if spec.evaluation_mode:
        return
    if is_sharded:
        raise conflict("A loader that shards itself, as with a DistributedSampler,", setting, _KEEP_ORIGINAL_ORDER)
    if loader.num_workers and not loader.in_order:
        raise conflict("The loader's in_order=False", setting, "Remove it: the order would depend on timing.")


def _fix_shuffle(loader: Any, spec: ShardingSpec, is_shared: bool) -> None:
    """Give a plain shuffle a source of randomness that all ranks can share."""
    *outer, shuffle = sampler_chain(loader)
    if shuffle is loader.batch_sampler or not hasattr(shuffle, "generator"):
        return
    uses_global_batch = spec.global_batch_size is not None
    if type(shuffle) is RandomSampler and (uses_global_batch or spec.config.use_seedable_sampler):
        seed = torch.initial_seed() if spec.config.data_seed is None else spec.config.data_seed
        replacement: Any = SeedableRandomSampler(
            shuffle.data_source,
            shuffle.replacement,
            given_num_samples(shuffle),
            data_seed=spec.peers.broadcast_object(seed) if is_shared and not uses_global_batch else seed,
        )
    elif is_shared and not uses_global_batch and not spec.config.use_seedable_sampler and shuffle.generator is None:
        # Any other sampler stays the user's own object, whose weights or indices may change later.
        replacement = copy.copy(shuffle) if type(shuffle) is RandomSampler else shuffle
        replacement.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    else:
        return
    if replacement is shuffle:
        return
    if loader.sampler is shuffle:
        vars(loader)["sampler"] = replacement
    if outer and type(outer[-1]) is BatchSampler and outer[-1] is loader.batch_sampler:
        vars(loader)["batch_sampler"] = BatchSampler(replacement, outer[-1].batch_size, outer[-1].drop_last)
    elif outer and type(outer[-1]) is BatchSampler and outer[-1] is loader.sampler:
        vars(loader)["sampler"] = BatchSampler(replacement, outer[-1].batch_size, outer[-1].drop_last)
    elif outer:
        outer[-1].sampler = replacement  # The user may hold this batch sampler, so it is kept.
