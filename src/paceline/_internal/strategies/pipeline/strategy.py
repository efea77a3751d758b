"""Pipeline parallelism, with FSDP, tensor and expert parallelism inside each stage."""

from __future__ import annotations

import dataclasses
import re
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from paceline._internal.bigmodel.quantized_weights import is_quantized
from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.forward_wrappers import unwrap_forward, wrap_forward
from paceline._internal.core.settings import conflict
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.core.torch_private.module import is_batch_or_instance_norm
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.precision.autocast import AutocastForward
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime import rng
from paceline._internal.runtime.process import DistributedContext, Warnings, warn
from paceline._internal.strategies.base import StrategyOptions
from paceline._internal.strategies.fsdp import gradients
from paceline._internal.strategies.fsdp.expert_plan import ExpertPlan, has_experts, refuse_without_experts
from paceline._internal.strategies.fsdp.parallelize import shard_model
from paceline._internal.strategies.fsdp.param_init import Weights, follow_shards
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin
from paceline._internal.strategies.fsdp.strategy import FSDPStrategy, _sharded_models
from paceline._internal.strategies.fsdp.tensor_parallel import TensorPlan
from paceline._internal.strategies.parallelism_config import ParallelismConfig
from paceline._internal.strategies.parallelism_handlers import TorchPipelineParallelConfig
from paceline._internal.strategies.pipeline.gradients import StageGradients
from paceline._internal.strategies.pipeline.local_part import LocalPart
from paceline._internal.strategies.pipeline.microbatches import no_generation
from paceline._internal.strategies.pipeline.partition import partition_model
from paceline._internal.strategies.pipeline.pipeline import Pipeline, PipelineForward, pipeline_of
from paceline._internal.strategies.pipeline.state import PipelineState
from paceline._internal.strategies.state.model_tensors import bare, live_tensors
from paceline._internal.strategies.state.whole import gather_state


class PipelineStrategy(FSDPStrategy):
    """To its base class, a model is the part of it that this rank holds."""

    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        super().__init__(process, precision, options)
        asked = f"pp_size={self._layout.pp_size}"
        if self._layout.cp_enabled:
            raise conflict(asked, f"cp_size={self._layout.cp_size}", "They do not combine yet: use tp_size instead.")
        if precision.fp8_backend is not None:
            raise conflict(asked, "mixed_precision=fp8", "They do not combine yet: use bf16.")
        self.state, self._warnings = PipelineState(self.process, self.mesh.group("pp")), Warnings()
        self._pipelines: weakref.WeakKeyDictionary[Pipeline, None] = weakref.WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_pipelines": None, "state": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.state, self._pipelines = PipelineState(self.process, self.mesh.group("pp")), weakref.WeakKeyDictionary()

    @property
    def stage_size(self) -> int:
        return self.mesh.group("stage").size

    @property
    def _layout(self) -> ParallelismConfig:
        assert self.options.parallelism_config is not None
        return self.options.parallelism_config

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        if evaluation_mode:
            return super().prepare_model(model, optimizers, place, evaluation_mode)
        mesh, world, config = self.mesh, self.process.world, self._layout.pp_handler or TorchPipelineParallelConfig()
        stages, plugin = mesh.group("pp"), self._plugin_for_stages()
        self._check(model)
        Weights(model, world, False, None).finish()  # All ranks have one model, with the ties of rank 0's.
        partition = partition_model(model, stages.size, config)
        is_first_pipeline, widens = mesh.group("stage").rank == 0, self.precision.dtype is not None
        part = LocalPart(model, partition, world, stages, is_first_pipeline, widens)
        self._shard(part, plugin)
        part.finish(getattr(plugin and plugin.mixed_precision_policy, "param_dtype", None))
        held = StageGradients(part, stages, plugin is not None and not plugin.reshard_after_forward)
        for optimizer in optimizers:
            follow_shards(optimizer)
        others = part, held, stages, mesh.group("dp"), self.precision, config
        wrap_forward(model, PipelineForward, lambda forward: Pipeline(forward, *others))
        self.precision.prepare_model(model)
        for module in model.modules():
            if hasattr(type(module), "generate"):
                vars(module)["generate"] = _refuse_generation
        # The stages work on one batch, so they must draw the same augmentations. This also connects all of them.
        rng.restore(stages.broadcast_object(rng.capture(world.device)), world.device)
        stages.all_reduce(torch.zeros(1, device=world.device))
        held.equalise_shared()
        self.is_prepared(model)
        return model

    def is_prepared(self, model: nn.Module) -> bool:
        pipeline = pipeline_of(model)
        if pipeline is not None:
            self._pipelines[pipeline] = None
        return pipeline is not None and super().is_prepared(pipeline.part.modules)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, place: bool) -> AcceleratedOptimizer:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise UnsupportedError("LBFGS needs all of the gradient on one rank, and under pp_size none has it.")
        return super().prepare_optimizer(optimizer, place)

    def blocks_to_compile(self, model: nn.Module) -> Sequence[nn.Module] | None:
        pipeline = pipeline_of(model)
        return None if pipeline is None else pipeline.part.blocks

    def obstacle_to_trials(self, model: nn.Module) -> str | None:
        return "its layers are spread over a pipeline" if pipeline_of(model) else None

    def no_sync(self, model: nn.Module) -> AbstractContextManager[Any]:  # type: ignore[override]
        """Every backward pass reduces its gradients, since holding them back would take a second whole copy."""
        return nullcontext()

    def gradient_receivers(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        for pipeline in self._pipelines:
            pipeline.gradients.may_discard = True
        return parameters

    def backward(self, loss: torch.Tensor, is_last: bool, **kwargs: Any) -> None:
        for option in ("inputs", "create_graph"):
            if kwargs.get(option) not in (None, False):
                raise UnsupportedError(
                    f"backward({option}=...) cannot work under pp_size, where the model's call has computed the "
                    "gradients already. Leave it out. To keep gradients from some weights, freeze them before the call."
                )
        try:
            super().backward(loss, is_last, **kwargs)
        finally:
            for pipeline in self._pipelines:
                pipeline.gradients.may_discard = False
        self._note_gradients()

    def scale_gradients(self, parameters: Iterable[torch.Tensor], factor: torch.Tensor) -> None:
        super().scale_gradients(parameters, factor)
        self._note_gradients()

    def clip_grad_value(self, parameters: list[torch.Tensor], clip_value: float) -> None:
        super().clip_grad_value(parameters, clip_value)
        self._note_gradients()

    def after_unscaling(self) -> None:
        self._note_gradients()

    def before_step(self, optimizer: AcceleratedOptimizer) -> None:
        are_changed = [pipeline.gradients.has_script_changed_gradients() for pipeline in self._pipelines]
        if any(are_changed):
            self._warnings.once(
                "changed gradients",
                "The script changes the gradients of a pipeline, where each rank has those of its own stage only. So "
                "torch.nn.utils.clip_grad_norm_ clips by a wrong norm: call accelerator.clip_grad_norm_ instead. "
                "Changes to each gradient by itself are right.",
            )
        super().before_step(optimizer)

    def replicated_parameters(self, model: nn.Module) -> dict[str, torch.Tensor]:
        pipeline = pipeline_of(model)
        return {} if pipeline is None else super().replicated_parameters(pipeline.part.modules)

    def clip_grad_norm(self, parameters: list[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
        parameters, stages = self._ready_for_clipping(parameters), self.mesh.group("pp")
        counted = parameters
        if stages.rank:  # The first rank counts those that belong to no stage.
            own = {each for pipeline in self._pipelines for each in pipeline.gradients.counted_weights()}
            counted = [each for each in parameters if each in own]
        # It takes each gradient for one that every stage has.
        norm = gradients.gradient_norm(counted, float(norm_type), self.process.world)
        norm *= stages.size ** (1 / float(norm_type))
        if max_norm != float("inf"):
            self.scale_gradients(parameters, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        split = {module for pipeline in self._pipelines for module in pipeline.part.model.modules()}
        if pipeline_of(model) is None and split.isdisjoint(model.modules()):
            return super().full_state_dict(model)
        plugin = self.options.fsdp_plugin
        everywhere = plugin is not None and not getattr(plugin.state_dict_config, "rank0_only", True)
        return dict(gather_state(live_tensors(model), self.process.world, everywhere))

    def _note_gradients(self) -> None:
        for pipeline in self._pipelines:
            pipeline.gradients.note_gradients()

    def _check(self, model: nn.Module) -> None:
        if bare(model) is not model:
            raise UnsupportedError(
                "A pipeline needs the plain model, and this one is compiled or wrapped. Pass the model itself. "
                "Accelerator(dynamo_backend=...) compiles the blocks of each stage."
            )
        if name := next((n for n, each in model.named_parameters() if is_dtensor(each) or is_quantized(each)), None):
            raise UnsupportedError(
                f"A pipeline needs plain weights, and {name} is quantised or split already. Load the model without "
                "quantization_config and distributed_config, and give the sizes in ParallelismConfig."
            )
        layout = self._layout
        if layout.ep_enabled and not self._has_experts:
            if not has_experts(model, layout):
                refuse_without_experts(model, layout)
            self._has_experts = True
        # The faults of these plans would otherwise show on one stage only. All ranks build the experts' mesh here.
        TensorPlan(model, self.mesh, layout.tp_handler, ExpertPlan(model, self.mesh, self.process.world, layout).inside)
        if any(is_batch_or_instance_norm(each) and "Batch" in type(each).__name__ for each in model.modules()):
            warn(
                "In a pipeline, batch norm takes its statistics from each micro-batch, so training differs from that "
                "on whole batches. Use GroupNorm or LayerNorm, or keep those layers in evaluation mode."
            )

    def _plugin_for_stages(self) -> FullyShardedDataParallelPlugin | None:
        """None if FSDP would have nothing to do. Trainer still needs the plugin, to know the model for a split one."""
        plugin = self.options.fsdp_plugin = self.options.fsdp_plugin or FullyShardedDataParallelPlugin()
        plugin.translate()
        plugin.set_cpu_offload()
        casts = getattr(plugin.mixed_precision_policy, "param_dtype", None) not in (None, self.precision.dtype)
        offloads = isinstance(plugin.cpu_offload, CPUOffloadPolicy)
        has_work = casts or offloads or plugin.activation_checkpointing or plugin.param_init_fn
        return plugin if has_work or self._layout.data_parallel_size > 1 else None

    def _shard(self, part: LocalPart, plugin: FullyShardedDataParallelPlugin | None) -> None:
        layout, modules, device = self._layout, part.modules, self.process.device
        if layout.tp_handler is not None and layout.tp_handler.plan:
            names = [name for name, _ in modules.named_modules()]
            plan = {key: style for key, style in layout.tp_handler.plan.items() if any(map(_matcher(key), names))}
            layout = dataclasses.replace(layout, tp_handler=dataclasses.replace(layout.tp_handler, plan=plan))
        options = dataclasses.replace(self.options, fsdp_plugin=plugin, parallelism_config=layout)
        # Equally seeded stages would give their blocks equal values, if they make them now.
        with rng.seeded(rng.derive_seed(rng.fingerprint(rng.capture()), part.rank), device):
            whole = shard_model(modules, self.mesh, self.mesh.group("stage"), self.precision, options, True)
        unwrap_forward(modules, AutocastForward)
        _sharded_models[modules] = whole
        if layout.tp_enabled:
            rng.restore(self.mesh.group("tp").broadcast_object(rng.capture(device)), device)


def _matcher(pattern: str) -> Any:
    return re.compile(re.escape(pattern).replace(r"\*", r"[^.]+")).fullmatch


def _refuse_generation(*args: Any, **kwargs: Any) -> NoReturn:
    raise no_generation()
