"""Preparing loaders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import DataLoader

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.errors import SettingError
from paceline._internal.data.api import shard_loader, skip_first_batches
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.prepare import ShardingSpec
from paceline._internal.data.sources.dispatched import SliceFunction
from paceline._internal.loop.seeds import LoaderSeeds


def _loader_option(name: str) -> Any:
    return property(
        lambda self: getattr(self.dataloader_config, name),
        lambda self, value: setattr(self.dataloader_config, name, value),
        doc=f"`dataloader_config.{name}`.",
    )


class DataLoaders(AcceleratorBase):
    _dataloaders: list[PreparedLoader]
    _seeds: LoaderSeeds
    _replica_check_every: int | None = None
    # Inside `prepare`, the optimizers and schedulers that came with the object at hand.
    _beside: dict[str, Any] | None = None

    split_batches: bool = _loader_option("split_batches")
    dispatch_batches: bool | None = _loader_option("dispatch_batches")
    even_batches: bool = _loader_option("even_batches")
    use_seedable_sampler: bool = _loader_option("use_seedable_sampler")
    non_blocking: bool = _loader_option("non_blocking")
    use_stateful_dataloader: bool = _loader_option("use_stateful_dataloader")

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: SliceFunction | None = None,
        *,
        already_sharded: bool | None = None,
        evaluation_mode: bool = False,
    ) -> PreparedLoader:
        """Prepare one loader, with options that `prepare` does not take.

        Args:
            data_loader: The loader to shard over the ranks. It stays usable.
            device_placement: Whether to move batches to `device`. The default is the Accelerator's setting.
            slice_fn_for_dispatch: Cuts a rank's batch out of the joined batches of all ranks, when batches are
                dispatched. It is called as `(batches, slice, process_index=..., num_processes=...)`.
            already_sharded: Pass True if the loader gives each rank its own shard already. A `DistributedSampler` is
                detected without this.
            evaluation_mode: Pass True if the loader is never trained on, so that `global_batch_size` need not divide it
                into steps.
        """
        loader = self._prepare_loader(
            data_loader,
            device_placement,
            slice_fn=slice_fn_for_dispatch,
            already_sharded=already_sharded,
            evaluation_mode=evaluation_mode,
        )
        if not evaluation_mode and self._beside is None:
            self._require_trainable_loader([loader])
        return loader

    def skip_first_batches(self, dataloader: DataLoader[Any], num_batches: int = 0) -> PreparedLoader:
        """A loader that starts in the middle of the epoch.

        Args:
            dataloader: A loader, prepared or not.
            num_batches: How many of this rank's batches to leave out, from the start of the epoch. Skips do not add up.
        """
        return skip_first_batches(dataloader, num_batches)

    @contextmanager
    def join_uneven_inputs(self, joinables: Sequence[Any], even_batches: bool | None = None) -> Iterator[None]:
        """Let ranks train on different numbers of batches, through torch's `Join`.

        Args:
            joinables: The prepared models, and any optimizer that communicates.
            even_batches: Overrides that option of the prepared loaders inside the block.
        """
        self._loop.policy.refuse_rank_dependent("join_uneven_inputs", "Remove it: padding batches do its job.")
        with ExitStack() as stack:
            for loader in self._dataloaders:
                stack.enter_context(loader.joining(even_batches))
            stack.callback(setattr, self._loop, "is_joined", self._loop.is_joined)
            self._loop.is_joined = True
            with self._strategy.join(joinables):
                yield

    def _places(self, device_placement: bool | None) -> bool:
        return self.device_placement if device_placement is None else device_placement

    def _prepare_loader(self, loader: DataLoader[Any], device_placement: bool | None, **options: Any) -> PreparedLoader:
        if isinstance(loader, PreparedLoader) and not loader.is_unsharded:
            if (self._loop.global_batch_size.value is None) != (loader.choose_seed is None):
                raise SettingError("This loader was prepared with another global_batch_size. Prepare the original.")
            if not any(loader.progress is known.progress for known in self._dataloaders):
                self._dataloaders.append(loader)
            loader.report_to(self._loop)
            return loader
        if isinstance(loader, PreparedLoader):
            # Batches were skipped before the loader was sharded, so the count is of all ranks' together.
            prepared = self._prepare_loader(loader.base_dataloader, device_placement, **options)
            return prepared.skipping(loader.skip_batches // prepared.batch_source.sharder.batches_per_round)
        shard, config = self._strategy.data_group, self.dataloader_config
        batch_size = self._loop.global_batch_size if self._loop.global_batch_size.value else None
        prepared = shard_loader(
            loader,
            ShardingSpec(
                shard.rank,
                shard.size,
                config,
                self._strategy.process.world,
                global_batch_size=batch_size,
                check_every=self._replica_check_every,
                **options,
            ),
            self.device if self._places(device_placement) else None,
            self.rng_types,
            owner=self._loop,
            number=len(self._dataloaders),
            choose_seed=self._loop.policy.seed_chooser(self._seeds, loader, config.data_seed),
        )
        self._strategy.adapt_loader(prepared)
        self._dataloaders.append(prepared)
        return prepared

    def _require_trainable_loader(self, new: list[PreparedLoader]) -> None:
        if new and all(loader.training_error is not None for loader in self._dataloaders):
            self._dataloaders[:] = [loader for loader in self._dataloaders if loader not in new]
            assert new[0].training_error is not None
            raise new[0].training_error
