"""Data parallelism without DDP: every rank holds the whole model, and gradients are reduced after the backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.step import Proceed, Stage, StepCall, StepTransform
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import Strategy, StrategyOptions
from paceline._internal.strategies.gradient_averaging import on_gradient, used_on_any_rank
from paceline._internal.strategies.state.model_tensors import bare


class Replicas:
    """Finds the gradients that have changed since they were last averaged, and has `reduce` average them."""

    def __init__(self, group: Group, reduce: Callable[[list[torch.Tensor]], None]) -> None:
        self.group, self._reduce = group, reduce
        self._models: list[weakref.ref[nn.Module]] = []
        self._paused: list[nn.Module] = []
        self._changed: set[int] = set()
        self._watched: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def __getstate__(self) -> dict[str, Any]:
        """The hooks do not follow a copy of a parameter, so a copy of this object watches afresh."""
        models = [model for known in self._models if (model := known()) is not None]
        return vars(self) | {"_models": models, "_paused": [], "_changed": set(), "_watched": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        models = [weakref.ref(model) for model in state["_models"]]
        vars(self).update(state, _models=models, _watched=weakref.WeakValueDictionary())

    @property
    def paused_models(self) -> list[nn.Module]:
        return self._paused

    def equalise(self, model: nn.Module) -> None:
        """Give every rank the weights of rank 0, as DDP does."""
        if not self.follows(model) and any(parameter.requires_grad for parameter in model.parameters()):
            for tensor in (*model.parameters(), *model.buffers()):
                self.group.broadcast(tensor)

    def follow(self, model: nn.Module) -> None:
        if not self.follows(model):
            self._models.append(weakref.ref(bare(model)))

    def follows(self, model: nn.Module) -> bool:
        return any(known() is bare(model) for known in self._models)

    def forget_models(self) -> list[weakref.ref[nn.Module]]:
        forgotten, self._models = self._models, []
        self._changed.clear()
        return forgotten

    @contextmanager
    def paused(self, model: nn.Module) -> Iterator[None]:
        """Leave this model's gradients as they are inside the block."""
        self._paused.append(bare(model))
        try:
            yield
        finally:
            self._paused.remove(bare(model))

    def parameters(self) -> list[torch.Tensor]:
        models = [model for known in self._models if (model := known()) is not None and model not in self._paused]
        return list(dict.fromkeys(parameter for model in models for parameter in model.parameters()))

    def catch_up(self) -> None:
        """For gradients of a backward pass that the Accelerator has not seen, such as `loss.backward()`."""
        if any(id(each) in self._changed for each in self._watched_parameters()):
            self.average_gradients()

    def average_gradients(self) -> None:
        parameters = self._watched_parameters()
        if not parameters:
            return
        has_changed = [id(each) in self._changed and each.grad is not None for each in parameters]
        self._changed.difference_update(map(id, parameters))
        if used := used_on_any_rank(parameters, has_changed, self.group):
            with torch.no_grad():
                self._reduce(used)

    def _watched_parameters(self) -> list[torch.Tensor]:
        """Looks for new ones each time, since a move to the device or a resize after `prepare` makes new parameters."""
        parameters = self.parameters() if self.group.size > 1 else []
        for parameter in parameters:
            if id(parameter) not in self._watched and (parameter.is_floating_point() or parameter.is_complex()):
                self._watched[id(parameter)] = parameter
                if parameter.grad is not None:
                    self._changed.add(id(parameter))
                on_gradient(parameter, lambda each: self._changed.add(id(each)))
        return parameters


class ReplicaSync(StepTransform):
    """Averages the gradients that a closure makes."""

    stage = Stage.REPLICA_SYNC
    follows_copies = False

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def step(self, proceed: Proceed, call: StepCall) -> Any:
        closure = call.closure
        if closure is None:
            return proceed(call)

        def averaging() -> Any:
            loss = closure()
            self._replicas.catch_up()
            return loss

        call.closure = averaging
        return proceed(call)


class ReplicaStrategy(Strategy):
    """Averages the gradients after the last backward pass of a step, and at the latest before they are used."""

    def __init__(
        self, process: DistributedContext, precision: Precision, options: StrategyOptions, replicas: Replicas
    ) -> None:
        super().__init__(process, precision, options)
        self.replicas = replicas

    def backward(self, loss: torch.Tensor, is_last: bool, **kwargs: Any) -> None:
        loss.backward(**kwargs)
        if is_last:
            self.replicas.average_gradients()

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        if self.process.world.size > 1:
            raise UnsupportedError("join_uneven_inputs needs DDP, which this run does not use. Remove it: loaders pad.")
        return super().join(joinables)

    def replicated_parameters(self, model: nn.Module) -> dict[str, torch.Tensor]:
        # On XLA, reading a checksum would compile a graph of its own.
        is_checked = self.replicas.follows(model) and self.process.device.type != "xla"
        return dict(bare(model).named_parameters()) if is_checked else {}

    def models_training_apart(self) -> list[nn.Module]:
        return self.replicas.paused_models

    def before_unscaling(self) -> None:
        self.replicas.catch_up()

    def before_step(self, optimizer: AcceleratedOptimizer) -> None:
        self.replicas.catch_up()

    def clip_grad_norm(self, parameters: list[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
        self.replicas.catch_up()
        return super().clip_grad_norm(parameters, max_norm, norm_type)

    def clip_grad_value(self, parameters: list[torch.Tensor], clip_value: float) -> None:
        self.replicas.catch_up()
        super().clip_grad_value(parameters, clip_value)
