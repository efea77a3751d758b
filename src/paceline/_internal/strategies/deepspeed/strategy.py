"""DeepSpeed: an engine owns each model together with its optimizer."""

from __future__ import annotations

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
from paceline._internal.strategies.deepspeed import state
from paceline._internal.strategies.deepspeed.auto_config import EngineConfig
from paceline._internal.strategies.deepspeed.engine import DeepSpeedEngineWrapper
from paceline._internal.strategies.deepspeed.imports import load_deepspeed, require_true_local_ranks
from paceline._internal.strategies.deepspeed.sequence_parallel import SequenceLoader, split_attention
from paceline._internal.strategies.deepspeed.wrappers import (
    DeepSpeedOptimizerWrapper,
    DeepSpeedSchedulerWrapper,
    DummyOptim,
    DummyScheduler,
)
from paceline._internal.strategies.sharded_base import ShardedStrategyBase, broadcast_replicated
from paceline._internal.strategies.unwrap import extract_model_from_parallel


@dataclass(eq=False)
class _Training:
    """An engine that trains, with what the user passed for it and what they get back."""

    driver: DeepSpeedEngineWrapper
    given_optimizer: Any
    given_scheduler: Any
    optimizer: DeepSpeedOptimizerWrapper
    scheduler: DeepSpeedSchedulerWrapper | None
    empty_groups: list[bool]
    parameters: set[torch.Tensor]


class DeepSpeedStrategy(ShardedStrategyBase):
    distributed_type = DistributedType.DEEPSPEED
    state_layout = "engine"

    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        super().__init__(connected(process), precision, options)
        layout = options.parallelism_config
        if layout is not None:
            if layout.tp_enabled or layout.cp_enabled or (layout.dp_replicate_enabled and layout.dp_shard_enabled):
                raise UnsupportedError(
                    "DeepSpeed combines with sp_size and one data-parallel size only. "
                    "For tp_size, cp_size or HSDP, leave DeepSpeed out."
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
        self._evaluating: list[weakref.ref[Any]] = []
        self._sequence_groups: Any = None
        self.configure((), (), RunShape(1, 1))

    def takes_as_optimizer(self, value: object) -> bool:
        return isinstance(value, (torch.optim.Optimizer, DummyOptim))

    def configure(self, batch_sizes: Sequence[int], schedulers: Sequence[Any], run: RunShape) -> None:
        self._batch_sizes, self._schedulers, self._run = batch_sizes, schedulers, run

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        if evaluation_mode and not any(map(state.is_partitioned, model.parameters())):
            return super().prepare_model(model, optimizers, place, evaluation_mode)
        optimizer = None if evaluation_mode else _optimizer_of(model, optimizers)
        scheduler = next((each for each in self._schedulers if optimizer and each.optimizer is optimizer), None)
        plugin, layout = self.options.deepspeed_plugin, self.options.parallelism_config
        assert plugin is not None
        splits = layout.sp_size if layout is not None and optimizer is not None else 1
        if splits > 1 and not self._run.has_equal_steps:
            raise UnsupportedError("global_batch_size does not work with sp_size. Use cp_size, without DeepSpeed.")
        config = EngineConfig(plugin)
        config.fill_batches(self._batch_sizes if optimizer else (), self._run, self.process.world.size // splits)
        config.fill_sizes(model)
        config.fill_optimizer(optimizer, self.process.device.type == "cpu")
        config.fill_scheduler(scheduler, self._run)
        config.follow_precision(self.precision.mode)
        clipping = config.take_clipping()
        config.check_complete()
        require_true_local_ranks(plugin.view(), self.process)
        config.warn_of_idle_offload()
        plugin.set_moe_leaf_modules(model)
        self._retire_engines_of(model)
        self.precision.prepare_model(extract_model_from_parallel(model, keep_torch_compile=False))
        arguments: dict[str, Any] = {"lr_scheduler": getattr(scheduler, "lr_scheduler_callable", None)}
        if isinstance(optimizer, DummyOptim):
            arguments["model_parameters"] = [group for group in optimizer.param_groups if group["params"]]
        elif optimizer is not None:
            arguments["optimizer"] = optimizer
        if layout is not None and splits > 1:
            batch_size = config.get_value("train_micro_batch_size_per_gpu")
            arguments["mpu"] = self._sequence_groups = split_attention(model, layout, batch_size)
        empty_groups = [not group["params"] for group in optimizer.param_groups] if optimizer else []
        has_history = _has_stepped(optimizer, model)
        engine: nn.Module = self._library.initialize(model=model, config=config.config, **arguments)[0]
        if optimizer is not None:
            broadcast_replicated(model.buffers(), self.process.world)  # The engine shares the weights only.
            if has_history and engine.optimizer is not optimizer:
                warn(
                    "DeepSpeed flattens the weights, so the state that this optimizer had before prepare() is not "
                    "used, and it starts afresh. To resume, call load_state after prepare()."
                )
            clipping = self._run.default_clipping if clipping is None else clipping
            self._register(engine, optimizer, scheduler, clipping, empty_groups)
        else:
            self._evaluating.append(weakref.ref(engine))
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
                _drop_empty_groups(scheduler, training.empty_groups)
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
                "belongs to one. Freeze the others for it, or put the models into one module."
            )
        involved[0].driver.backward(loss, is_last, **kwargs)

    def scale_gradients(self, parameters: Iterable[torch.Tensor], factor: torch.Tensor) -> None:
        for training in self._holding(parameters):
            training.driver.scale(float(factor))

    def clip_grad_norm(self, parameters: list[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
        trainings = self._holding(parameters)
        if not trainings:
            return torch.zeros((), device=self.process.device)
        if len(trainings) > 1 or not trainings[0].parameters <= set(parameters):
            raise UnsupportedError("DeepSpeed clips all the gradients of one model. Pass model.parameters().")
        return trainings[0].driver.clip(max_norm, norm_type)

    def clip_grad_value(self, parameters: list[torch.Tensor], clip_value: float) -> None:
        raise UnsupportedError("DeepSpeed cannot clip gradients by value. Use clip_grad_norm_, or FSDP.")

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        return state.whole_state(model, self.process.world)

    def teardown(self, released: Sequence[object]) -> None:
        """An engine's hooks keep it alive until it is destroyed. The script may go on with one that it has kept."""
        self._schedulers = ()
        for model in released:
            if isinstance(model, nn.Module):
                self._retire_engines_of(extract_model_from_parallel(model, keep_torch_compile=False))

    def _register(self, engine: Any, optimizer: Any, scheduler: Any, clipping: float | None, empty: list[bool]) -> None:
        driver, prepared = DeepSpeedEngineWrapper(engine), DeepSpeedOptimizerWrapper(engine.optimizer)
        driver.clipping, prepared.engine = clipping, driver
        own = engine.lr_scheduler and DeepSpeedSchedulerWrapper(engine.lr_scheduler, prepared)
        training = _Training(driver, optimizer, scheduler, prepared, own, empty, set(prepared.parameters()))
        vars(engine)[state.TRAINING] = training
        self._trainings.append(weakref.ref(training))

    def _retire_engines_of(self, model: nn.Module) -> None:
        """An earlier engine's hooks would go on taking the model's gradients."""
        for training in self._living():
            if not training.parameters.isdisjoint(model.parameters()):
                training.driver.engine.destroy()
                self._trainings.remove(weakref.ref(training))
        for reference in list(self._evaluating):
            engine = reference()
            if engine is not None and engine.module is model:
                engine.destroy()
                self._evaluating.remove(reference)

    def _living(self) -> list[_Training]:
        return [each for reference in self._trainings if (each := reference()) is not None]

    def _holding(self, parameters: Iterable[torch.Tensor]) -> list[_Training]:
        wanted = set(parameters)
        return [
            each for each in self._living() if each.driver.holds_gradients and not wanted.isdisjoint(each.parameters)
        ]


def _optimizer_of(model: nn.Module, optimizers: Sequence[Any]) -> Any:
    own = set(model.parameters())
    fresh = [each for each in optimizers if not isinstance(each, DeepSpeedOptimizerWrapper)]
    held = [(each, {tensor for group in each.param_groups for tensor in group["params"]}) for each in fresh]
    matching = [(each, tensors) for each, tensors in held if not own.isdisjoint(tensors)]
    if len(matching) > 1 or any(not tensors <= own for _, tensors in matching):
        raise SettingError(
            "DeepSpeed needs one optimizer for each model, with that model's weights only. "
            "Put models that share an optimizer into one module, and merge optimizers into groups of one."
        )
    return matching[0][0] if matching else None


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


def _drop_empty_groups(scheduler: Any, is_empty: list[bool]) -> None:
    """DeepSpeed removes an optimizer's empty groups, and a scheduler has a list entry for each."""
    for name, value in vars(scheduler).items() if any(is_empty) else ():
        if isinstance(value, list) and len(value) == len(is_empty) and name not in SCHEDULER_CHAIN:
            setattr(scheduler, name, [each for each, drops in zip(value, is_empty, strict=True) if not drops])
