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
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.zero1.sharded_optimizer import ShardedOptimizerState, sharded_state_of
from paceline._internal.optim.zero1.trainer_save import gather_before_trainer_saves
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.base import StrategyOptions
from paceline._internal.strategies.ddp.state import ZeRO1State
from paceline._internal.strategies.ddp.strategy import DDPStrategy, wrapper_of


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
        wrapper = wrapper_of(model)
        if wrapper is not None and wrapper.process_group.size() == self.data_group.size:
            self._replicas.add(wrapper)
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
        self._averaged: weakref.WeakKeyDictionary[DistributedDataParallel, set[torch.Tensor]]
        self._averaged = weakref.WeakKeyDictionary()
        self._backward_was_local = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_averaged": dict(self._averaged)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _averaged=weakref.WeakKeyDictionary(state["_averaged"]))

    def add(self, wrapper: DistributedDataParallel) -> None:
        """DDP averages what is trainable when it is built."""
        named = wrapper.module.named_parameters(remove_duplicate=False)
        trained = {each for name, each in named if each.requires_grad and name not in wrapper.parameters_to_ignore}
        self._averaged.setdefault(wrapper, {each for each in trained if type(each.data) is torch.Tensor})

    def are_averaged(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        models = list(self._averaged.values())
        return [each for each in parameters if any(each in model for model in models)]

    def note_backward(self) -> None:
        self._backward_was_local = self._is_under_no_sync()

    def may_differ(self) -> bool:
        return self._backward_was_local or self._is_under_no_sync()

    def _is_under_no_sync(self) -> bool:
        return not all(wrapper.require_backward_grad_sync for wrapper in self._averaged)
