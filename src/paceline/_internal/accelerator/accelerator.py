"""Building an `Accelerator` from its arguments and the settings."""

from __future__ import annotations

import copy
import functools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, ClassVar

from paceline._internal.accelerator.checkpointing import Checkpointing
from paceline._internal.accelerator.collectives import Collectives
from paceline._internal.accelerator.monitoring import Monitoring
from paceline._internal.accelerator.parallelism import Parallelism
from paceline._internal.accelerator.preparing import Preparing
from paceline._internal.accelerator.state import AcceleratorState, GradientState
from paceline._internal.accelerator.state_plugins import FIXED_PLUGINS
from paceline._internal.accelerator.stepping import Stepping
from paceline._internal.checkpoint.dataloader_state import ResumePoint
from paceline._internal.core.enums import DistributedType
from paceline._internal.core.errors import SettingError
from paceline._internal.core.kwargs_handlers import (
    DataLoaderConfiguration,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    KwargsHandler,
    ProjectConfiguration,
)
from paceline._internal.core.settings import Resolved, conflict
from paceline._internal.core.settings import training as settings
from paceline._internal.loop.callbacks.check_recorder import CheckRecorder, is_recording, save_nothing
from paceline._internal.loop.callbacks.replica_check import ReplicaCheck
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime import process
from paceline._internal.runtime.devices import wait_for_stream
from paceline._internal.runtime.environments import sagemaker
from paceline._internal.runtime.state_views import show_states
from paceline._internal.strategies.base import StrategyOptions
from paceline._internal.strategies.compilation import TorchDynamoPlugin
from paceline._internal.strategies.custom import CustomStrategy
from paceline._internal.strategies.ddp.strategy import DistributedDataParallelKwargs, resolve_shard_optimizer
from paceline._internal.strategies.registry import select_strategy


class _Default(int):
    """A default that can be told from the same number written in code."""


_ONE = _Default(1)
_UNSET: Any = object()


class Accelerator(Preparing, Stepping, Collectives, Checkpointing, Monitoring, Parallelism):
    """Runs a plain PyTorch training loop on whatever hardware the script was started on.

    Where an argument is left out, a launch flag, the environment or the config file may set it.

    Args:
        device_placement: Whether to move prepared models and batches to `device`.
        split_batches: Whether to cut each batch into one part per rank. It overrides that option of
            `dataloader_config`.
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        gradient_accumulation_steps: The number of batches in an optimizer step, on each rank.
        cpu: Whether to use the CPU even where there is an accelerator.
        dataloader_config: How prepared loaders shard, pad and move their batches.
        deepspeed_plugin: A `DeepSpeedPlugin` to train with DeepSpeed, or a dict of them, by name, for several models.
        fsdp_plugin: A `FullyShardedDataParallelPlugin`, to shard models with FSDP.
        torch_tp_plugin: An older way to give `parallelism_config=ParallelismConfig(tp_size=...)`.
        megatron_lm_plugin: Not supported. Use `parallelism_config` instead.
        rng_types: The random generators that the ranks synchronise at the start of each epoch: any of `"generator"`
            (the sampler's, and the default), `"torch"` and the device's, such as `"cuda"`.
        log_with: The trackers that `init_trackers` opens: a name such as `"tensorboard"`, a `GeneralTracker`, a list
            of those, or `"all"`.
        project_dir: The folder, or URL, for checkpoints and local logs.
        project_config: How checkpoints are named and how many are kept. Its own `project_dir` comes first.
        gradient_accumulation_plugin: The number of accumulation steps, together with further options.
        step_scheduler_with_optimizer: Pass False for schedulers that advance at other times than the optimizer, such
            as once per epoch.
        kwargs_handlers: Options for DDP, autocast, the gradient scaler, the process group, FP8 or the profiler. Give
            at most one of each kind of `KwargsHandler`.
        dynamo_backend: The backend with which `torch.compile` compiles prepared models, such as `"inductor"`.
        dynamo_plugin: That backend, together with further options of `torch.compile`.
        deepspeed_plugins: Another name for `deepspeed_plugin`.
        parallelism_config: A `ParallelismConfig`, which lays the ranks out for data, tensor and context parallelism.
        global_batch_size: The number of samples in an optimizer step, over all ranks. With it, the result is the same
            on any number of ranks.
        scheduler_unit: `"step"` advances a prepared scheduler once per optimizer step. The default, `"process"`,
            advances it once for each rank.
        fast_path: Pass False to turn off fused optimizer kernels, DDP's bucket views and copying batches ahead.
        shard_optimizer: Whether, under DDP, each rank keeps and updates only its shard of the optimizers' state.
        replica_check_every: Compare the ranks' copies of the weights after every so many optimizer steps and before
            each save, and warn if they differ. The default is 200. Pass 0 to turn that off, and the check of streams.
        checkpoint_every: Save in the background under `project_dir` after every so many optimizer steps, or so much
            time, such as `"30m"`, and before SIGTERM ends the job.
        optimize: True to apply every speed and memory optimisation that checks out on the model and the device, or the
            names of those to try. `optimization_report()` gives the outcome.
        memory_budget: Recompute as many of a model's blocks as it takes to fit into this share of the device, such as
            0.8 or `"80%"`, or this size, such as `"20GB"`.
        report_every: Print the loss and `throughput()` after every so many optimizer steps, send them to the trackers,
            and record them in `project_dir` for `paceline report`.
        peak_flops: One device's peak operations a second, such as `989e12`, for the MFU. Default: from a table of GPUs.
        fp8_config: The FP8 backend and its options.
        kwarg_handlers: Another spelling of `kwargs_handlers`.
        strategy: Your own way to combine the ranks' gradients, in place of DDP. See `paceline.strategies`.

    Example:
        ```python
        import torch
        from paceline import Accelerator

        accelerator = Accelerator(gradient_accumulation_steps=2)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        ```
    """

    _fixed: ClassVar[Mapping[str, str]] = {
        **Preparing._fixed,
        **{name: FIXED_PLUGINS[name] for name in ("deepspeed_plugin", "parallelism_config")},
        **dict.fromkeys(("state", "gradient_state"), "Create another Accelerator, or assign to this one's attributes."),
        **dict.fromkeys(
            ("ao_recipe_handler", "te_recipe_handler", "has_fp8_handler", "fp8_enabled", "delayed_fp8_autocast"),
            "Pass Accelerator(fp8_config=...), or a recipe in its kwargs_handlers.",
        ),
        "init_handler": "The process group has been set up. Pass the handler in Accelerator(kwargs_handlers=[...]).",
        "has_lomo_optimizer": "It follows from the optimizers that are prepared.",
    }

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool = _UNSET,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = _ONE,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        torch_tp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        rng_types: Sequence[Any] | None = None,
        log_with: Any = None,
        project_dir: str | os.PathLike[str] | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[KwargsHandler] | None = None,
        dynamo_backend: str | None = None,
        dynamo_plugin: TorchDynamoPlugin | None = None,
        deepspeed_plugins: Any = None,
        parallelism_config: Any = None,
        *,
        global_batch_size: int | None = None,
        scheduler_unit: str | None = None,
        fast_path: bool | None = None,
        shard_optimizer: bool | None = None,
        strategy: CustomStrategy | None = None,
        checkpoint_every: int | str | timedelta | None = None,
        optimize: bool | str | Sequence[str] | None = None,
        memory_budget: float | str | None = None,
        replica_check_every: int | None = None,
        report_every: int | None = None,
        peak_flops: float | None = None,
        fp8_config: Mapping[str, Any] | None = None,
        kwarg_handlers: Sequence[KwargsHandler] | None = None,
    ) -> None:
        if deepspeed_plugin is not None and deepspeed_plugins is not None:
            raise conflict("deepspeed_plugin", "deepspeed_plugins", "Pass one of them.")
        if dynamo_backend is not None and dynamo_plugin is not None:
            raise conflict("dynamo_backend", "dynamo_plugin", "Put the backend in the plugin.")
        options = StrategyOptions.from_plugins(
            deepspeed_plugin or deepspeed_plugins, fsdp_plugin, torch_tp_plugin, megatron_lm_plugin, parallelism_config
        )
        mode = options.agreed_precision(settings.MIXED_PRECISION.resolve(mixed_precision))
        batch_size = settings.GLOBAL_BATCH_SIZE.resolve(global_batch_size)
        plugin = _accumulation_plugin(gradient_accumulation_steps, gradient_accumulation_plugin, batch_size, options)
        self.scheduler_unit = _scheduler_unit(scheduler_unit, batch_size)
        self.device_placement = device_placement
        self.step_scheduler_with_optimizer = step_scheduler_with_optimizer
        self.rng_types = ["generator"] if rng_types is None else list(rng_types)
        self.dataloader_config = dataloader_config or DataLoaderConfiguration()
        if split_batches is not _UNSET:
            self.dataloader_config = copy.copy(self.dataloader_config)
            self.dataloader_config.split_batches = split_batches
        self.project_configuration = project_config or ProjectConfiguration()
        if self.project_configuration.project_dir is None:
            self.project_configuration.set_directories(project_dir)

        options.handlers = _checked_handlers([*(kwargs_handlers or ()), *(kwarg_handlers or ())])
        options.fast_path = settings.FAST_PATH.resolve(fast_path).value
        ddp_handler = options.handler(DistributedDataParallelKwargs)
        options.shard_optimizer = resolve_shard_optimizer(shard_optimizer, ddp_handler)
        joined = process.init(cpu, **_group_options(options.handler(InitProcessGroupKwargs)))
        self._set_rank(joined)
        precision = Precision(mode, self.device, options.handlers, fp8_config)
        self._strategy = select_strategy(joined, precision, options, strategy)
        self._loop = StepCoordinator(self._strategy, plugin, batch_size)
        for callback in self._strategy.callbacks():
            self.add_callback(callback)
        self._replica_check_every = settings.REPLICA_CHECK_EVERY.resolve(replica_check_every).value
        if self._replica_check_every and self.num_processes > 1:
            self.add_callback(ReplicaCheck(self._loop, self._replica_check_every))
        self.state = AcceleratorState.of(self._strategy, dynamo_plugin or TorchDynamoPlugin(dynamo_backend))
        self.gradient_state = GradientState.of(self._loop.policy)
        show_states(self._loop, state=self.state, gradient_state=self.gradient_state)
        self._set_up_preparing()
        self._set_up_optimizing(optimize, memory_budget)
        self._set_up_checkpointing(checkpoint_every)
        self._set_up_tracking(log_with)
        self._set_up_monitoring(report_every, peak_flops)
        if is_recording():
            # Under `paceline check`, leave the user's real checkpoints alone.
            vars(self).update(dict.fromkeys(("save", "save_model", "save_state"), save_nothing))
            self.add_callback(CheckRecorder(self._loop))

    @property
    def distributed_type(self) -> DistributedType:
        return self._strategy.distributed_type

    @property
    def multi_device(self) -> bool:
        """Whether several ranks each drive an accelerator."""
        return self.use_distributed and self.device.type != "cpu"

    @property
    def global_batch_size(self) -> int | None:
        return self._loop.global_batch_size.value

    @property
    def project_dir(self) -> str | os.PathLike[str] | None:
        return self.project_configuration.project_dir

    @property
    def model_dir(self) -> str | os.PathLike[str] | None:
        """Where to save the final model: in a SageMaker job the folder that is uploaded, elsewhere `project_dir`."""
        return sagemaker.model_dir() or self.project_dir

    @property
    def logging_dir(self) -> str | os.PathLike[str] | None:
        return self.project_configuration.logging_dir

    @functools.wraps(Checkpointing.resume)
    def resume(self, **options: Any) -> ResumePoint:
        """Load the newest good checkpoint, if any, continue the trackers' runs, and return `.epoch` and `.step`."""
        start = super().resume(**options)
        self._tracking.note_resume(found_checkpoint=bool(start.epoch or start.step))
        return start

    def end_training(self) -> None:
        """Wait for the device and for background saves, call each callback's `on_teardown`, and close the trackers.

        The process group stays until the process exits.
        """
        with ExitStack() as afterwards:  # Last in, first out, and each runs even if one before has failed.
            afterwards.callback(self._tracking.finish)
            for method in reversed(self._loop.callbacks.on_teardown):
                afterwards.callback(method)
            afterwards.callback(self._finish_checkpointing)
            self._loop.end_step()
            wait_for_stream(self.device)


def _accumulation_plugin(
    steps: int, given: GradientAccumulationPlugin | None, batch_size: Resolved[int | None], options: StrategyOptions
) -> GradientAccumulationPlugin:
    plugin = GradientAccumulationPlugin(**given.to_dict()) if given else GradientAccumulationPlugin()
    if plugin.num_steps is not None and steps not in (1, plugin.num_steps):
        raise conflict(
            f"gradient_accumulation_steps={steps}", f"the plugin's num_steps={plugin.num_steps}", "Pass one of them."
        )
    in_code = plugin.num_steps if plugin.num_steps is not None else None if steps is _ONE else steps
    resolved = options.agreed_accumulation(settings.GRADIENT_ACCUMULATION_STEPS.resolve(in_code), given)
    if batch_size.value is not None:
        # Config files say 1 to mean nothing, and so do scripts' own flags. A plugin means it, as Trainer's does.
        if resolved.value != 1 or plugin.num_steps is not None:
            raise conflict(resolved, batch_size, "Keep one: accumulation follows from the global batch size.")
        if not plugin.sync_with_dataloader:
            raise conflict("sync_with_dataloader=False", batch_size, "Remove it: a step never spans two epochs.")
    plugin.num_steps = resolved.value
    if given is None or not given.was_chosen("sync_each_batch"):
        plugin.sync_each_batch = settings.SYNC_EACH_BATCH.resolve().value
    return plugin


def _scheduler_unit(in_code: str | None, batch_size: Resolved[int | None]) -> str:
    unit = settings.SCHEDULER_UNIT.resolve(in_code)
    if batch_size.value is None:
        return unit.value
    if unit.is_given and unit.value != "step":
        raise conflict(unit, batch_size, "Remove it: the schedule must not depend on the number of ranks.")
    return "step"


def _checked_handlers(handlers: list[KwargsHandler]) -> list[KwargsHandler]:
    for kind, count in Counter(map(type, handlers)).items():
        if not issubclass(kind, KwargsHandler):
            raise SettingError(f"kwargs_handlers holds a {kind.__name__}. It takes objects such as GradScalerKwargs.")
        if count > 1:
            raise SettingError(f"kwargs_handlers holds {count} {kind.__name__} objects. Merge them into one.")
    return handlers


def _group_options(handler: InitProcessGroupKwargs | None) -> dict[str, Any]:
    if handler is None:
        return {}
    return handler.to_dict() | {"backend": handler.backend if handler.was_chosen("backend") else None}
