"""`prepare`, and its reverse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from paceline._internal.accelerator.data_loaders import DataLoaders
from paceline._internal.accelerator.handlers import Handlers
from paceline._internal.accelerator.optimizing import Optimizing
from paceline._internal.core.errors import SettingError, UnsupportedError, UsageError
from paceline._internal.core.forward_wrappers import wrap_forward
from paceline._internal.data.api import DataLoaderDispatcher, DataLoaderShard
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.samplers import BatchSamplerShard
from paceline._internal.loop.callbacks.weight_average import copy_applied
from paceline._internal.loop.seeds import LoaderSeeds
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.scheduler import AcceleratedScheduler
from paceline._internal.optim.zero1.sharded_optimizer import sharded_state_of
from paceline._internal.precision.fp8.extra_state import allow_checked_extra_state
from paceline._internal.runtime.memory import release_memory
from paceline._internal.runtime.uncalled_methods import warn_of_uncalled_methods
from paceline._internal.strategies.base import RunShape
from paceline._internal.strategies.compilation import compile_model
from paceline._internal.strategies.deepspeed.wrappers import DummyOptim, DummyScheduler
from paceline._internal.strategies.model_loss import LossForward, LossFunction
from paceline._internal.strategies.placement import check_optimizer, check_placement, has_device_map
from paceline._internal.strategies.unwrap import extract_model_from_parallel, has_fsdp1, is_compiled_module

_WRAPPERS = (AcceleratedOptimizer, BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard)


class Preparing(DataLoaders, Handlers, Optimizing):
    def _set_up_preparing(self) -> None:
        prepared = self._loop.prepared
        self._models, self._optimizers = prepared.models, prepared.optimizers
        self._schedulers, self._dataloaders = prepared.schedulers, prepared.loaders
        self._seeds = LoaderSeeds()

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Make models, optimizers, loaders and schedulers ready for this hardware, and return them in their order.

        Other objects, and those that are prepared already, come back as they are.

        Args:
            *args: The objects. Pass a model together with its optimizer, since sharding replaces its parameters.
            device_placement: For each object, whether to move it to the device.

        Example:
            ```python
            import torch
            from paceline import Accelerator

            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.AdamW(model.parameters())
            loader = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4)
            model, optimizer, loader = Accelerator().prepare(model, optimizer, loader)
            ```
        """
        if device_placement is not None and len(device_placement) != len(args):
            raise SettingError(f"device_placement has {len(device_placement)} entries for {len(args)} objects.")
        strategy, results = self._strategy, list(args)

        def prepare_each(matches: Callable[[Any], bool], prepare_one: Callable[..., Any]) -> list[int]:
            indices = [index for index, each in enumerate(args) if matches(each)]
            for index in indices:
                place = device_placement[index] if device_placement else None
                results[index] = prepare_one(args[index], device_placement=place)
            return indices

        plugins = (strategy.options.parallelism_config, strategy.options.deepspeed_plugin)
        warn_of_uncalled_methods(self, self.state, self.gradient_state, *plugins, *_WRAPPERS)
        # Through the public methods, which subclasses and fine-tuning tools replace.
        self._beside = {
            "optimizers": [each for each in args if strategy.takes_as_optimizer(each)],
            "schedulers": [each for each in args if _is_scheduler(each)],
        }
        try:
            loaders = prepare_each(lambda each: isinstance(each, DataLoader), self.prepare_data_loader)
            self._require_trainable_loader([results[i] for i in loaders if isinstance(results[i], PreparedLoader)])
            strategy.expect_models([each for each in args if isinstance(each, nn.Module)])
            models = prepare_each(lambda each: isinstance(each, nn.Module), self.prepare_model)
        finally:
            self._beside = None
            strategy.expect_models([])
        prepare_each(strategy.takes_as_optimizer, self.prepare_optimizer)
        prepare_each(_is_scheduler, lambda each, **_: self.prepare_scheduler(each))
        for each in args:
            if isinstance(each, DummyOptim) and not strategy.takes_as_optimizer(each):
                raise _needs_deepspeed(each)
        if models:
            for index in loaders[:1]:
                results[index] = strategy.split_sequences(results[index])
        return results[0] if len(results) == 1 else tuple(results)

    def prepare_model(
        self,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
        loss_fn: LossFunction | None = None,
    ) -> nn.Module:
        """Prepare one model.

        Args:
            model: The model.
            device_placement: Whether to move it to the device. Default: as the Accelerator was told.
            evaluation_mode: Give it only its device and its precision, and do not wrap or shard it for training.
            loss_fn: For a model that does not compute its loss, as a pipeline needs. `model(inputs, labels=labels)`
                then returns `loss_fn(output, labels)` as `.loss`, and the model's own result as `.output`.
        """
        if loss_fn is not None:
            if self._strategy.is_prepared(model):
                raise UsageError("This model is prepared already, so it cannot take a loss_fn. Pass it the first time.")
            wrap_forward(extract_model_from_parallel(model, keep_torch_compile=False), LossForward, loss_fn)
        return self._prepare_model(model, device_placement, evaluation_mode, **self._beside or {})

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> AcceleratedOptimizer:
        """Prepare one optimizer.

        Args:
            optimizer: The optimizer. Its model must be prepared too, before or after it.
            device_placement: Whether to move its state to its parameters' devices. Default: as the Accelerator does.
        """
        for known in self._optimizers:
            if optimizer is known or optimizer is known.optimizer:
                return known
        if isinstance(optimizer, AcceleratedOptimizer) and optimizer.control is self._loop:
            prepared = optimizer
        else:
            bare = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
            check_optimizer(bare, self._models)
            if sharded_state_of(bare) is not None and not self._strategy.shards_optimizer:
                raise SettingError(
                    "Another Accelerator has divided this optimizer between the processes. "
                    "Give this one shard_optimizer=True too, or build a new optimizer."
                )
            prepared = self._strategy.prepare_optimizer(bare, self._places(device_placement))
            prepared.control = self._loop
        if prepared not in self._optimizers:
            self._optimizers.append(prepared)
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        """Prepare one learning-rate scheduler.

        Args:
            scheduler: The scheduler. From now on it advances only when a prepared optimizer has stepped.
        """
        for known in self._schedulers:
            if scheduler is known or scheduler is known.scheduler:
                return known
        prepared = scheduler
        own = self._strategy.own_scheduler(scheduler)
        if own is not None:
            prepared, own.control = own, self._loop
        elif isinstance(scheduler, DummyScheduler):
            raise _needs_deepspeed(scheduler)
        elif not (isinstance(scheduler, AcceleratedScheduler) and scheduler.control is self._loop):
            bare = scheduler.scheduler if isinstance(scheduler, AcceleratedScheduler) else scheduler
            once = self._schedules_by_step()
            prepared = AcceleratedScheduler(bare, self._optimizers, self.step_scheduler_with_optimizer, once)
            prepared._data_shards = self._strategy.data_group.size
            prepared.control = self._loop
        if prepared not in self._schedulers:
            self._schedulers.append(prepared)
        return prepared  # type: ignore[no-any-return]

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        """The model inside what `prepare` returned.

        Args:
            model: A prepared model.
            keep_fp32_wrapper: False to also remove autocast from its forward, in place.
            keep_torch_compile: False to also look inside `torch.compile`.
        """
        return extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """A prepared model's whole tensors. Every rank must call this: a sharded model's arrive on rank 0 only.

        Args:
            model: A prepared model.
            unwrap: False to keep the wrappers' prefixes, such as `module.`, in the names.
        """
        if not unwrap and self._strategy.state_layout == "replicated":
            return copy_applied(self._loop, model.state_dict())
        names = [] if unwrap else list(model.state_dict())
        whole = copy_applied(self._loop, self._strategy.full_state_dict(model))
        return dict(zip(names, whole.values(), strict=True)) if names and whole else whole

    def verify_device_map(self, model: nn.Module) -> bool:
        """Whether the model is spread over devices by a `device_map`.

        Args:
            model: Any model.
        """
        return has_device_map(model)

    def free_memory(self, *objects: Any) -> list[None]:
        """Forget everything that was prepared, and free its memory.

        Args:
            *objects: Your own references, as in `model, optimizer = accelerator.free_memory(model, optimizer)`.
                Under DeepSpeed, the engines of the models among them are destroyed, even if you hold them elsewhere.

        Returns:
            `None` for each of `objects`, to assign over it.
        """
        self._loop.reset()
        self._strategy.teardown(objects)
        self._seeds = LoaderSeeds(self._seeds.base)
        return release_memory(*objects)

    def clear(self, *objects: Any) -> list[None]:
        """Another name for `free_memory`.

        Args:
            *objects: Your own references, to assign the result over.
        """
        return self.free_memory(*objects)

    def _prepare_model(
        self,
        model: nn.Module,
        device_placement: bool | None,
        evaluation_mode: bool = False,
        optimizers: Sequence[Optimizer] = (),
        schedulers: Sequence[Any] = (),
    ) -> nn.Module:
        if has_fsdp1(model):
            raise UnsupportedError(
                "This model is wrapped in FullyShardedDataParallel, of which a checkpoint would hold one shard only. "
                "Pass the plain model, with Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin())."
            )
        strategy = self._strategy
        bare = extract_model_from_parallel(model, keep_torch_compile=False)
        slots = (i for i, each in enumerate(self._models) if self.unwrap_model(each, keep_torch_compile=False) is bare)
        slot = next(slots, len(self._models))
        if slot < len(self._models) and strategy.is_prepared(self._models[slot]) and not evaluation_mode:
            return self._models[slot]
        if any(isinstance(module, nn.SyncBatchNorm) for module in bare.modules()):
            what = "SyncBatchNorm, which mixes the batches of all ranks,"
            self._loop.policy.refuse_rank_dependent(what, "Use BatchNorm or GroupNorm.")
        if strategy.is_prepared(model):
            strategy.refresh_precision(bare)
            strategy.register_wrapped_model(model, [*optimizers, *self._optimizers])
        else:
            may_move = check_placement(bare, strategy, evaluation_mode)
            was_compiled = is_compiled_module(model)
            place = may_move and self._places(device_placement)
            strategy.configure(self._batch_sizes(), schedulers, self._run_shape())
            self._note_ddp_handler_is_read()
            model = strategy.prepare_model(model, [*optimizers, *self._optimizers], place, evaluation_mode)
            if not was_compiled:
                model = compile_model(model, self.state.dynamo_plugin, strategy.blocks_to_compile(model))
        allow_checked_extra_state(bare)
        if self._optimizations is not None and not evaluation_mode:
            self._optimizations.add(model)
        if slot == len(self._models) or not evaluation_mode:
            self._models[slot : slot + 1] = [model]
        return model

    def _schedules_by_step(self) -> bool:
        return self.split_batches or self.scheduler_unit == "step"

    def _batch_sizes(self) -> list[int]:
        """Each prepared loader's samples per rank and batch, where it says."""
        shards = self._strategy.data_group.size
        return [size // shards for loader in self._dataloaders if (size := loader.total_batch_size)]

    def _run_shape(self) -> RunShape:
        advances = 1 if self._schedules_by_step() else self._strategy.data_group.size
        return self._loop.policy.run_shape(advances)


def _is_scheduler(value: object) -> bool:
    return isinstance(value, (torch.optim.lr_scheduler.LRScheduler, AcceleratedScheduler, DummyScheduler))


def _needs_deepspeed(placeholder: object) -> SettingError:
    return SettingError(
        f"{type(placeholder).__name__} stands for a part of a DeepSpeed config, and this run has none. "
        "Launch with --use_deepspeed, or pass a real one."
    )
