"""Preparing loaders without an `Accelerator`."""

from __future__ import annotations

import pkgutil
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
    """A prepared loader that every rank reads. Built directly, it is a `DataLoader` that is not sharded.

    Args:
        dataset: The dataset to load.
        device: Where to move batches, if anywhere.
        rng_types: The random generators to synchronise at the start of each epoch.
        synchronized_generator: A further generator that `"generator"` in `rng_types` stands for.
        skip_batches: How many batches to leave out at the start.
        use_stateful_dataloader: Whether to read through torchdata, so that a dataset's own state is saved.
        _drop_last: Another way to pass `DataLoader`'s `drop_last`.
        _non_blocking: Whether to copy to the device without waiting.
        torch_device_mesh: Has no effect, since nothing is sharded.
        iteration: The first epoch.
        **kwargs: Arguments of `DataLoader`.
    """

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
        config = DataLoaderConfiguration(
            dispatch_batches=False, non_blocking=_non_blocking, use_stateful_dataloader=use_stateful_dataloader
        )
        spec = ShardingSpec(0, 1, config, process.current().world, already_sharded=False)
        loader = shard_loader(_plain_loader(dataset, _drop_last, kwargs), spec, device, rng_types)
        _become(self, loader, skip_batches)
        self.progress.order.extra_generator = synchronized_generator
        self.set_epoch(iteration)


class DataLoaderDispatcher(PreparedLoader):
    """A prepared loader that the main rank reads for all.

    Args:
        dataset: The dataset to load.
        split_batches: Whether to cut each batch into one part per rank, instead of giving whole batches to the ranks in
            turn.
        skip_batches: How many batches to leave out at the start.
        use_stateful_dataloader: Whether to read through torchdata, so that a dataset's own state is saved.
        _drop_last: Another way to pass `DataLoader`'s `drop_last`.
        _non_blocking: Whether to copy to the device without waiting.
        slice_fn: Cuts a rank's batch out of the joined batches of all ranks, when batches are dispatched. It is called
            as `(batches, slice, process_index=..., num_processes=...)`.
        torch_device_mesh: A mesh, over whose `dp_replicate` and `dp_shard` axes alone the loader is sharded.
        iteration: The first epoch.
        **kwargs: Arguments of `DataLoader`.
    """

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
        _become(self, loader, skip_batches)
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
    is_dispatched = isinstance(batch_source, DispatchedSource)
    kind: type[PreparedLoader] = DataLoaderDispatcher if is_dispatched else DataLoaderShard
    if batch_source.stateful:  # Its module is imported only now, because torchdata is optional.
        kind = pkgutil.resolve_name(f"{__package__}.stateful_loaders:Stateful{kind.__name__}")
    return kind.around(
        batch_source,
        device=device,
        rng_types=[each for each in rng_types or () if not is_dispatched or str(each) != "generator"],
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
    """Give one rank its shard of a loader, without an `Accelerator`.

    Args:
        dataloader: The loader to shard. It stays usable.
        device: Where `put_on_device` moves batches. The default is this rank's device.
        num_processes: The number of shards. The default is the number of ranks.
        process_index: The shard to take. The default is this rank's.
        split_batches: Whether to cut each batch into one part per rank, instead of giving whole batches to the ranks in
            turn.
        put_on_device: Whether to move batches to `device`.
        rng_types: The random generators to synchronise at the start of each epoch. The sampler's always is.
        dispatch_batches: Whether the main rank reads for all. With `put_on_device`, that is the default for an iterable
            dataset.
        even_batches: Whether to fill the last batches with samples from the epoch's start, so that all ranks get as
            many.
        slice_fn_for_dispatch: Cuts a rank's batch out of the joined batches of all ranks, when batches are dispatched.
            It is called as `(batches, slice, process_index=..., num_processes=...)`.
        use_seedable_sampler: Whether to make a plain shuffle a function of the seed and the epoch.
        data_seed: That seed. The default is torch's.
        non_blocking: Whether to copy to the device without waiting.
        use_stateful_dataloader: Whether to read through torchdata, so that a dataset's own state is saved.
        torch_device_mesh: A mesh, over whose `dp_replicate` and `dp_shard` axes alone the loader is sharded.
        already_sharded: Pass True if the loader gives each rank its own shard already. A `DistributedSampler` is
            detected without this.
    """
    joined = process.current()
    rank, size = (
        _data_shard(torch_device_mesh)
        if torch_device_mesh is not None
        else (joined.rank_info.rank, joined.rank_info.size)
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
    """A loader that starts in the middle of the epoch.

    Args:
        dataloader: A loader, prepared or not.
        num_batches: How many of this rank's batches to leave out, from the start of the epoch. Skips do not add up.
    """
    if not isinstance(num_batches, int) or num_batches < 0:
        raise SettingError(f"num_batches is {num_batches!r}, but it must be a whole number of at least 0.")
    if not isinstance(dataloader, PreparedLoader):
        whole = ShardingSpec(0, 1, DataLoaderConfiguration(dispatch_batches=False), already_sharded=False)
        # It has an owner, so that no Accelerator takes it for one of its own.
        dataloader = shard_loader(dataloader, whole, None, None, owner=LoaderListener(), is_unsharded=True)
    return dataloader.skipping(num_batches)


def _become(built: PreparedLoader, prepared: PreparedLoader, skip_batches: int) -> None:
    vars(built).update(vars(prepared), skip_batches=skip_batches)
    if isinstance(prepared, type(built)):  # A script's own subclass stays what it is.
        built.__class__ = type(prepared)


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
