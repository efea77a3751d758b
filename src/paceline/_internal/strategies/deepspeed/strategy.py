"""DeepSpeed: an engine owns each model together with its optimizer."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from paceline._internal.core.enums import DistributedType
from paceline._internal.core.errors import SettingError, UnsupportedError, UsageError
from paceline._internal.core.torch_private.optimizer import SCHEDULER_CHAIN
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.scheduler import AcceleratedScheduler
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.distributed.mesh import connected
from paceline._internal.runtime.process import DistributedContext, warn
from paceline._internal.strategies.base import RunShape, StrategyOptions
from paceline._internal.strategies.deepspeed import lifetime, state
from paceline._internal.strategies.deepspeed.auto_config import EngineConfig
from paceline._internal.strategies.deepspeed.engine import DeepSpeedEngineWrapper
from paceline._internal.strategies.deepspeed.imports import load_deepspeed, require_true_local_ranks
from paceline._internal.strategies.deepspeed.sequence_parallel import SequenceLoader, split_attention
from paceline._internal.strategies.deepspeed.shared_engine import JoinedModels, SharedEngineModel
from paceline._internal.strategies.deepspeed.trainable import FixedParameters
from paceline._internal.strategies.deepspeed.wrappers import (
    DeepSpeedOptimizerWrapper,
    DeepSpeedSchedulerWrapper,
    DummyOptim,
    DummyScheduler,
)
from paceline._internal.strategies.sharded_base import ShardedStrategyBase, broadcast_replicated, cannot_copy
from paceline._internal.strategies.unwrap import extract_model_from_parallel


@dataclass(eq=False)
class _Training:
    """An engine that trains, with what the user passed for it and what they get back."""

    driver: DeepSpeedEngineWrapper
    given_optimizer: Any
    given_scheduler: Any
    optimizer: DeepSpeedOptimizerWrapper
    scheduler: DeepSpeedSchedulerWrapper | None
    groups: list[list[torch.Tensor]]
    parameters: set[torch.Tensor]
    fixed: FixedParameters


class DeepSpeedStrategy(ShardedStrategyBase):
    distributed_type = DistributedType.DEEPSPEED
    state_layout = "engine"

    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        super().__init__(connected(process), precision, options)
        layout = options.parallelism_config
        if layout is not None:
            splits_model = layout.tp_enabled or layout.cp_enabled or layout.ep_enabled or layout.pp_enabled
            if splits_model or (layout.dp_replicate_enabled and layout.dp_shard_enabled):
                raise UnsupportedError(
                    "DeepSpeed combines with sp_size and one data-parallel size only. "
                    "For tp_size, cp_size, ep_size, pp_size or HSDP, leave DeepSpeed out."
                )
            layout.mesh(self.process)
        if precision.reduces_in_8_bits:
            raise UnsupportedError("DeepSpeed keeps its own gradients and optimizer state. Use the FP8 backend AO.")
        self.state = state.DeepSpeedState(self.process)
        self._library = load_deepspeed(self.process)
        assert options.deepspeed_plugin is not None
        options.select_deepspeed_plugin(options.deepspeed_plugin)
        precision.scaling = None  # The engine scales the loss.
        # Each engine keeps its own entry alive.
        self._trainings: list[weakref.ref[_Training]] = []
        self._has_engines = False
        self._sequence_groups: Any = None
        self.configure((), (), RunShape(1, 1))
        self.expect_models(())

    def __getstate__(self) -> dict[str, Any]:
        if self._has_engines:
            raise cannot_copy("DeepSpeed")
        return vars(self) | {"_library": None, "_trainings": [], "_sequence_groups": None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        self._library = load_deepspeed(self.process)

    def takes_as_optimizer(self, value: object) -> bool:
        return isinstance(value, (torch.optim.Optimizer, DummyOptim))

    def configure(self, batch_sizes: Sequence[int], schedulers: Sequence[Any], run: RunShape) -> None:
        self._batch_sizes, self._schedulers, self._run = batch_sizes, schedulers, run

    def expect_models(self, models: Sequence[nn.Module]) -> None:
        self._beside = [each for each in dict.fromkeys(models) if not self.is_prepared(each)]
        self._joined: dict[nn.Module, nn.Module] = {}

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        if evaluation_mode and not any(map(state.is_partitioned, model.parameters())):
            return super().prepare_model(model, optimizers, place, evaluation_mode)
        if model not in self._joined:
            optimizer, models = (None, [model]) if evaluation_mode else _optimizer_of(model, self._beside, optimizers)
            engine = self._build_engine(models, optimizer)
            if len(models) == 1:
                return engine
            self._joined.update({each: SharedEngineModel(engine, index) for index, each in enumerate(models)})
        return self._joined[model]

    def obstacle_to_trials(self, model: nn.Module) -> str | None:
        is_partitioned = any(map(state.is_partitioned, model.parameters()))
        return "ZeRO 3 gathers each weight inside the model's blocks" if is_partitioned else None

    def _build_engine(self, models: list[nn.Module], optimizer: Any) -> nn.Module:
        model = models[0] if len(models) == 1 else JoinedModels(models)
        scheduler = next((each for each in self._schedulers if optimizer and each.optimizer is optimizer), None)
        plugin, layout = self.options.deepspeed_plugin, self.options.parallelism_config
        assert plugin is not None
        splits = layout.sp_size if layout is not None and optimizer is not None else 1
        if splits > 1 and not self._run.has_equal_steps:
            raise UnsupportedError("global_batch_size does not work with sp_size. Use cp_size, without DeepSpeed.")
        if splits > 1 and len(models) > 1:
            raise UnsupportedError("sp_size splits the sequences of one model, and this optimizer trains several.")
        config = EngineConfig(plugin)
        config.fill_batches(self._batch_sizes if optimizer else (), self._run, self.process.world.size // splits)
        config.fill_sizes(models[0])
        config.fill_optimizer(optimizer, self.process.device.type == "cpu")
        config.fill_scheduler(scheduler, self._run)
        config.follow_precision(self.precision.mode)
        clipping = config.take_clipping()
        config.check_complete()
        require_true_local_ranks(plugin.view(), self.process)
        config.warn_of_idle_offload()
        plugin.set_moe_leaf_modules(model)
        for each in models:
            lifetime.destroy_engines_of(each, _trained_by)  # Their hooks would go on taking its gradients.
            self.precision.prepare_model(extract_model_from_parallel(each, keep_torch_compile=False))
        arguments: dict[str, Any] = {"lr_scheduler": getattr(scheduler, "lr_scheduler_callable", None)}
        if isinstance(optimizer, DummyOptim):
            arguments["model_parameters"] = [group for group in optimizer.param_groups if group["params"]]
        elif optimizer is not None:
            arguments["optimizer"] = optimizer
        if layout is not None and splits > 1:
            batch_size = config.get_value("train_micro_batch_size_per_gpu")
            arguments["mpu"] = self._sequence_groups = split_attention(model, layout, batch_size)
        groups = [list(group["params"]) for group in optimizer.param_groups] if optimizer else []
        optimized = {each for group in groups for each in group}
        has_history = _has_stepped(optimizer, model)
        engine: nn.Module = self._library.initialize(model=model, config=config.config, **arguments)[0]
        lifetime.release_with_last_reference(engine, trains=optimizer is not None)
        self._has_engines = True
        if optimizer is not None:
            broadcast_replicated(model.buffers(), self.process.world)  # The engine shares the weights only.
            if len(optimizer.param_groups) < len(groups):
                for stale in _schedulers_of(optimizer):
                    _drop_empty_groups(stale, groups)
            if has_history and engine.optimizer is not optimizer:
                warn(
                    "DeepSpeed flattens the weights, so the state that this optimizer had before prepare() is not "
                    "used, and it starts afresh. To resume, call load_state after prepare()."
                )
            clipping = self._run.default_clipping if clipping is None else clipping
            self._register(engine, optimizer, scheduler, clipping, groups, FixedParameters(engine, optimized))
        return engine

    def is_prepared(self, model: nn.Module) -> bool:
        return state.engine_of(model) is not None

    def prepare_optimizer(self, optimizer: Any, place: bool) -> AcceleratedOptimizer:
        for training in self._living():
            if optimizer is training.given_optimizer or optimizer is training.optimizer.optimizer:
                return training.optimizer
        plugin = self.options.deepspeed_plugin
        raise UsageError(
            "DeepSpeed builds one engine from a model and its optimizer, and this optimizer has no model. "
            + (
                "If this Trainer has trained or evaluated already, set trainer.model_wrapped = trainer.model first."
                if plugin is not None and plugin.is_from_trainer
                else "Pass both to one call: accelerator.prepare(model, optimizer)."
            )
        )

    def adapt_scaler(self, scaler: torch.amp.GradScaler) -> torch.amp.GradScaler:
        raise UnsupportedError("DeepSpeed scales the loss itself, and takes no scaler. Set fp16 in its config.")

    def engines(self) -> Sequence[DeepSpeedEngineWrapper]:
        return [each.driver for each in self._living()]

    def own_scheduler(self, scheduler: Any) -> AcceleratedScheduler | None:
        for training in self._living():
            if training.scheduler is not None and scheduler in (training.given_scheduler, training.scheduler):
                return training.scheduler
            if getattr(scheduler, "optimizer", None) is training.given_optimizer:
                if isinstance(scheduler, DummyScheduler) or training.scheduler is not None:
                    raise UsageError(
                        "DeepSpeed takes its scheduler with the model. Pass both to one call of prepare()."
                    )
                _drop_empty_groups(scheduler, training.groups)
        return None

    def split_sequences(self, loader: Any) -> Any:
        if self._sequence_groups is None or isinstance(loader, SequenceLoader):
            return loader
        return SequenceLoader(loader, self._sequence_groups, self.process.device)

    def backward(self, loss: torch.Tensor, is_last: bool, **kwargs: Any) -> None:
        trainings = self._living()
        if not trainings:
            raise UsageError(
                "DeepSpeed runs the backward pass, so first call accelerator.prepare(model, optimizer). "
                "After free_memory(model), which destroys the engine, prepare the plain model again."
            )
        involved = _reached_by(loss, trainings) if len(trainings) > 1 else trainings
        if len(involved) != 1:
            raise UnsupportedError(
                f"This loss depends on the trainable weights of {len(involved)} DeepSpeed engines, and a backward pass "
                "belongs to one. Freeze the others for it, or give the models one optimizer."
            )
        involved[0].fixed.check(involved[0].driver.engine.module)
        involved[0].driver.backward(loss, is_last, **kwargs)

    def replicated_parameters(self, model: nn.Module) -> dict[str, torch.Tensor]:
        """Not ZeRO-3's, nor those that DeepSpeed has marked as experts or as split by its tensor parallelism."""
        bare = extract_model_from_parallel(model, keep_torch_compile=False)
        return {
            name: each
            for name, each in (bare.named_parameters() if self.is_prepared(model) else ())
            if not state.is_partitioned(each)
            and getattr(each, "allreduce", True)
            and not getattr(each, "tensor_model_parallel", False)
        }

    def scale_gradients(self, parameters: Iterable[torch.Tensor], factor: torch.Tensor) -> None:
        for training in self._holding(parameters):
            training.driver.scale(float(factor))

    def clip_grad_norm(self, parameters: list[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
        trainings = self._holding(parameters)
        if not trainings:
            return torch.zeros((), device=self.process.device)
        if len(trainings) > 1 or not trainings[0].parameters <= set(parameters):
            raise UnsupportedError("DeepSpeed clips all the gradients of one optimizer. Pass them all.")
        return trainings[0].driver.clip(max_norm, norm_type)

    def clip_grad_value(self, parameters: list[torch.Tensor], clip_value: float) -> None:
        raise UnsupportedError("DeepSpeed cannot clip gradients by value. Use clip_grad_norm_, or FSDP.")

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        for training in self._living():
            training.driver.check_trained()
        return state.whole_state(model, self.process.world)

    def teardown(self, released: Sequence[object]) -> None:
        """The script may go on with an engine that it has kept."""
        had_engines, self._has_engines, self._schedulers = self._has_engines, False, ()
        for model in released:
            if isinstance(model, nn.Module):
                lifetime.destroy_engines_of(extract_model_from_parallel(model, keep_torch_compile=False), _trained_by)
        if had_engines:
            gc.collect()  # This destroys the dropped engines. The next collection frees what their hooks held.

    def _register(
        self,
        engine: Any,
        optimizer: Any,
        scheduler: Any,
        clipping: float | None,
        groups: list[list[torch.Tensor]],
        fixed: FixedParameters,
    ) -> None:
        driver, prepared = DeepSpeedEngineWrapper(engine), DeepSpeedOptimizerWrapper(engine.optimizer)
        driver.clipping, prepared.engine = clipping, driver
        own = engine.lr_scheduler and DeepSpeedSchedulerWrapper(engine.lr_scheduler, prepared)
        training = _Training(driver, optimizer, scheduler, prepared, own, groups, set(prepared.parameters()), fixed)
        vars(engine)[state.TRAINING] = training
        self._trainings.append(weakref.ref(training))

    def _living(self) -> list[_Training]:
        found = [each for reference in self._trainings if (each := reference()) is not None]
        return [each for each in found if lifetime.is_alive(each.driver.engine)]

    def _holding(self, parameters: Iterable[torch.Tensor]) -> list[_Training]:
        wanted = set(parameters)
        return [
            each for each in self._living() if each.driver.holds_gradients and not wanted.isdisjoint(each.parameters)
        ]


def _optimizer_of(model: nn.Module, beside: list[nn.Module], optimizers: Sequence[Any]) -> tuple[Any, list[nn.Module]]:
    """The model's optimizer, if it has one, and the models whose weights that optimizer holds."""
    fresh = [each for each in optimizers if not isinstance(each, DeepSpeedOptimizerWrapper)]
    held = {id(each): {tensor for group in each.param_groups for tensor in group["params"]} for each in fresh}

    def optimizers_of(module: nn.Module) -> list[Any]:
        return [each for each in fresh if not held[id(each)].isdisjoint(module.parameters())]

    if not (matching := optimizers_of(model)):
        return None, [model]
    tensors, models = held[id(matching[0])], [model]
    if not tensors <= set(model.parameters()):
        models = [each for each in beside if not tensors.isdisjoint(each.parameters())] or models
    if any(len(optimizers_of(each)) > 1 for each in models):
        raise SettingError("DeepSpeed needs one optimizer for each model. Merge the optimizers into groups of one.")
    if not tensors <= {tensor for each in models for tensor in each.parameters()}:
        raise SettingError(
            "This optimizer has weights that are in none of the models beside it, and DeepSpeed builds one engine from "
            "them all. Put each weight into a module, and pass all to one call: prepare(first, second, optimizer)."
        )
    return matching[0], models


def _trained_by(engine: Any) -> set[torch.Tensor]:
    training = vars(engine).get(state.TRAINING)
    return set() if training is None else training.parameters


def _has_stepped(optimizer: Any, model: nn.Module) -> bool:
    states = getattr(optimizer, "state", {})
    return any(states.get(each) and float(states[each].get("step", 1)) for each in model.parameters())


def _reached_by(loss: torch.Tensor, trainings: list[_Training]) -> list[_Training]:
    """The engines whose weights are in the loss's graph."""
    leaves, seen, waiting = set(), set(), [loss.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves.add(getattr(node, "variable", None))
            waiting += [following for following, _ in node.next_functions]
    return [each for each in trainings if not leaves.isdisjoint(each.parameters)]


def _schedulers_of(optimizer: Any) -> list[Any]:
    """transformers 4 never prepares its scheduler, and an optimizer keeps no reference to one."""
    schedulers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.lr_scheduler.LRScheduler))
    return [each for each in schedulers if vars(each).get("optimizer") is optimizer]


def _drop_empty_groups(scheduler: Any, groups: list[list[torch.Tensor]]) -> None:
    """DeepSpeed removes an optimizer's empty groups, and a scheduler has a list entry for each."""
    is_empty = [not group for group in groups]
    for name, value in vars(scheduler).items() if any(is_empty) else ():
        if isinstance(value, list) and len(value) == len(is_empty) and name not in SCHEDULER_CHAIN:
            setattr(scheduler, name, [each for each, drops in zip(value, is_empty, strict=True) if not drops])
