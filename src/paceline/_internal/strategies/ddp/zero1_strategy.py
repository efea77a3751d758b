"""DDP in which each rank keeps and updates only its shard of the optimizers' state."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline._internal.core.settings import conflict
from paceline._internal.core.torch_private.dynamo import without_compilation
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.zero1.sharded_optimizer import ShardedOptimizerState, sharded_state_of
from paceline._internal.optim.zero1.trainer_save import gather_before_trainer_saves
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import StrategyOptions
from paceline._internal.strategies.ddp.state import ZeRO1State
from paceline._internal.strategies.ddp.strategy import DDPStrategy
from paceline._internal.strategies.ddp.trainable import followers


class ZeRO1Strategy(DDPStrategy):
    shards_optimizer = True

    def __init__(self, process: DistributedContext, precision: Precision, options: StrategyOptions) -> None:
        super().__init__(process, precision, options)
        self.state = ZeRO1State(process)
        self.teardown(())

    def teardown(self, released: Sequence[object]) -> None:
        self._replicas = _Replicas()
        self._totals = [0] * self.data_group.size

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        model = super().prepare_model(model, optimizers, place, evaluation_mode)
        self.register_wrapped_model(model, optimizers)
        return model

    def register_wrapped_model(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        super().register_wrapped_model(model, optimizers)
        if (followed := without_compilation(model)) in followers:
            self._replicas.add(followed)
        for sharded in filter(None, map(sharded_state_of, optimizers)):
            sharded.replicas = self._replicas
            sharded.assign_owners()

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, place: bool) -> AcceleratedOptimizer:
        prepared = super().prepare_optimizer(optimizer, place)
        sharded = sharded_state_of(optimizer)
        if sharded is None:
            prepared.add_transform(ShardedOptimizerState(optimizer, self.data_group, self._replicas, self._totals))
        else:
            sharded.replicas = self._replicas
        gather_before_trainer_saves()
        return prepared

    def backward(self, loss: torch.Tensor, is_last: bool, **kwargs: Any) -> None:
        super().backward(loss, is_last, **kwargs)
        self._replicas.note_backward()

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        raise conflict(
            "join_uneven_inputs, which lets a rank stop early,",
            self.options.shard_optimizer,
            "Every rank must update its shard: leave even_batches on, or set global_batch_size.",
        )


class _Replicas:
    def __init__(self) -> None:
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._backward_was_local = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_models": list(self._models)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _models=weakref.WeakSet(state["_models"]))

    def add(self, model: nn.Module) -> None:
        self._models.add(model)

    def are_averaged(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """A frozen parameter gets its owner once it trains."""
        trained = [each for each in parameters if each.requires_grad and type(each.data) is torch.Tensor]
        models = [model for model in self._models if model in followers] if trained else []
        averaged = {parameter for model in models for parameter in followers[model].averaged().values()}
        return [each for each in trained if each in averaged]

    def note_backward(self) -> None:
        self._backward_was_local = self._is_under_no_sync()

    def may_differ(self) -> bool:
        return self._backward_was_local or self._is_under_no_sync()

    def _is_under_no_sync(self) -> bool:
        return not all(
            model.require_backward_grad_sync if isinstance(model, DistributedDataParallel) else followers[model].syncs
            for model in self._models
            if model in followers
        )
