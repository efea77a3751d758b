"""Preparing loaders without an `Accelerator`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline._internal.core.errors import SettingError
from paceline._internal.core.kwargs_handlers import DataLoaderConfiguration
from paceline._internal.data.iteration import LoaderListener
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.prepare import ShardingSpec, build_source, shard_in_steps
from paceline._internal.data.sources.dispatched import DispatchedSource, SliceFunction
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group

_DATA_AXES = ("dp_replicate", "dp_shard")


class DataLoaderShard(PreparedLoader):
    """A prepared loader that every process reads. Built directly, it is a `DataLoader` that divides nothing."""

    def __init__(
        self,
        dataset: Any,
        device: torch.device | None = None,
        rng_types: Sequence[Any] | None = None,
        synchronized_generator: torch.Generator | None = None,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        # Nothing is divided, so the mesh has no bearing.
        config = DataLoaderConfiguration(
            dispatch_batches=False, non_blocking=_non_blocking, use_stateful_dataloader=use_stateful_dataloader
        )
        spec = ShardingSpec(0, 1, config, process.current().world, already_sharded=False)
        loader = shard_loader(_plain_loader(dataset, _drop_last, kwargs), spec, device, rng_types)
        vars(self).update(vars(loader), skip_batches=skip_batches)
        self.progress.order.extra_generator = synchronized_generator
        self.set_epoch(iteration)


class DataLoaderDispatcher(PreparedLoader):
    """A prepared loader that the main process reads for all."""

    def __init__(
        self,
        dataset: Any,
        split_batches: bool = False,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        slice_fn: SliceFunction | None = None,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        loader = prepare_data_loader(
            _plain_loader(dataset, _drop_last, kwargs),
            split_batches=split_batches,
            put_on_device=True,
            dispatch_batches=True,
            slice_fn_for_dispatch=slice_fn,
            non_blocking=_non_blocking,
            use_stateful_dataloader=use_stateful_dataloader,
            torch_device_mesh=torch_device_mesh,
        )
        vars(self).update(vars(loader), skip_batches=skip_batches)
        self.set_epoch(iteration)


def shard_loader(
    loader: DataLoader[Any],
    spec: ShardingSpec,
    device: torch.device | None,
    rng_types: Sequence[Any] | None,
    **attributes: Any,
) -> PreparedLoader:
    """`attributes` are those of `PreparedLoader`."""
    if not isinstance(loader, DataLoader):
        raise SettingError(f"Expected a torch DataLoader, but got a {type(loader).__name__}. Wrap it in a DataLoader.")
    batch_source = build_source(loader, spec)
    kind = DataLoaderDispatcher if isinstance(batch_source, DispatchedSource) else DataLoaderShard
    return kind.around(
        batch_source,
        device=device,
        rng_types=[each for each in rng_types or () if kind is DataLoaderShard or str(each) != "generator"],
        non_blocking=spec.config.non_blocking,
        connected=spec.peers.size > 1,
        training_error=shard_in_steps(batch_source, spec) if spec.global_batch_size else None,
        **attributes,
    )


def prepare_data_loader(
    dataloader: DataLoader[Any],
    device: torch.device | None = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    split_batches: bool = False,
    put_on_device: bool = False,
    rng_types: Sequence[Any] | None = None,
    dispatch_batches: bool | None = None,
    even_batches: bool = True,
    slice_fn_for_dispatch: SliceFunction | None = None,
    use_seedable_sampler: bool = False,
    data_seed: int | None = None,
    non_blocking: bool = False,
    use_stateful_dataloader: bool = False,
    torch_device_mesh: Any = None,
    *,
    already_sharded: bool | None = None,
) -> PreparedLoader:
    """Give one process its share of a loader. `DataLoaderConfiguration` explains most of the options.

    Args:
        num_processes: With `process_index`, the share to take. Default: this process's own.
        put_on_device: Move batches to `device`, by default this process's.
        rng_types: Generators to synchronise at the start of each epoch. The sampler's always is.
        torch_device_mesh: Divide over its `dp_replicate` and `dp_shard` axes only.
        already_sharded: True if the loader gives each process its own share. A `DistributedSampler` is detected.
    """
    joined = process.current()
    rank, size = (
        _data_shard(torch_device_mesh) if torch_device_mesh is not None else (joined.place.rank, joined.place.size)
    )
    is_own = num_processes in (None, size) and process_index in (None, rank)
    if dispatch_batches is None and not put_on_device:
        dispatch_batches = False
    config = DataLoaderConfiguration(
        split_batches,
        dispatch_batches,
        even_batches,
        use_seedable_sampler,
        data_seed,
        non_blocking,
        use_stateful_dataloader,
    )
    spec = ShardingSpec(
        (0 if num_processes == 1 else rank) if process_index is None else process_index,
        size if num_processes is None else num_processes,
        config,
        joined.world if is_own or (num_processes or size) > 1 else Group(),
        slice_fn_for_dispatch,
        already_sharded=already_sharded,
    )
    kinds = dict.fromkeys([*map(str, rng_types or ()), "generator"])
    return shard_loader(dataloader, spec, (device or joined.device) if put_on_device else None, list(kinds))


def skip_first_batches(dataloader: DataLoader[Any], num_batches: int = 0) -> PreparedLoader:
    """A loader that starts at batch `num_batches` of the epoch. The position is absolute: skips do not add up."""
    if not isinstance(num_batches, int) or num_batches < 0:
        raise SettingError(f"num_batches is {num_batches!r}, but it must be a whole number of at least 0.")
    if not isinstance(dataloader, PreparedLoader):
        whole = ShardingSpec(0, 1, DataLoaderConfiguration(dispatch_batches=False), already_sharded=False)
        # It has an owner, so that no Accelerator takes it for one of its own.
        dataloader = shard_loader(dataloader, whole, None, None, owner=LoaderListener(), is_unsharded=True)
    return dataloader.skipping(num_batches)


def _plain_loader(dataset: Any, drop_last: bool, settings: dict[str, Any]) -> DataLoader[Any]:
    if drop_last and settings.get("batch_sampler") is None:
        settings = settings | {"drop_last": True}
    return DataLoader(dataset, **settings)


def _data_shard(mesh: Any) -> tuple[int, int]:
    rank, size = 0, 1
    for axis in _DATA_AXES:
        if axis in (mesh.mesh_dim_names or ()):
            rank, size = rank * mesh[axis].size() + mesh.get_local_rank(axis), size * mesh[axis].size()
    return rank, size
