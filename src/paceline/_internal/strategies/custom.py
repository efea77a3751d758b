"""A strategy of the user's own: its public interface, and the adapter that runs it."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime.devices import distributed_type_for
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.process import DistributedContext, warn
from paceline._internal.strategies.base import StrategyOptions
from paceline._internal.strategies.replicas import Replicas, ReplicaStrategy, ReplicaSync
from paceline._internal.strategies.state.access import StateAccess

_KEY = "strategy"


class CustomStrategy(ABC):
    """A way of your own to combine the ranks' gradients, in place of DDP. Pass an instance as `Accelerator(strategy=)`.

    Every rank holds the whole model and starts from rank 0's weights. Paceline still shards the data, accumulates,
    clips, applies mixed precision and writes checkpoints. Only `reduce_gradients` must be written.

    Example:
        ```python
        import torch
        import torch.distributed as dist
        from paceline import Accelerator
        from paceline.strategies import CustomStrategy

        class Mean(CustomStrategy):
            def reduce_gradients(self, parameters):
                for parameter in parameters:
                    dist.all_reduce(parameter.grad)
                    parameter.grad /= dist.get_world_size()

        accelerator = Accelerator(strategy=Mean())
        model = accelerator.prepare(torch.nn.Linear(4, 1))
        accelerator.backward(model(torch.ones(4, device=accelerator.device)).sum())
        ```
    """

    def prepare_model(self, model: nn.Module) -> None:  # noqa: B027
        """Set up for a model that is to be trained, for example by allocating buffers or registering hooks.

        Args:
            model: The model, on its device and with rank 0's weights. It must keep its parameters.
        """

    @abstractmethod
    def reduce_gradients(self, parameters: list[torch.Tensor]) -> None:
        """Replace each parameter's `.grad` by the mean over the ranks, or by an estimate that is the same on all.

        All ranks call this together, with autograd off, after the last backward pass of an optimizer step and before
        gradients are clipped. A job of one rank never calls it.

        Args:
            parameters: Those that have got a gradient on any rank, in the same order on all. On a rank that has not
                used one, its gradient is zero. Under fp16, gradients carry the loss scale and may be infinite.
        """

    def state_dict(self) -> dict[str, Any]:
        """What this rank must remember to resume, as tensors and plain values. Each rank's is saved by itself."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore this rank's state. If the number of ranks has changed, Paceline warns and does not call this.

        Args:
            state: What `state_dict` returned on this rank, with its tensors on the CPU.
        """

    def teardown(self) -> None:  # noqa: B027
        """Release what is held for the prepared models. `Accelerator.free_memory` calls this."""


def check_custom_strategy(custom: object) -> None:
    if not isinstance(custom, CustomStrategy):
        raise SettingError(
            f"strategy is {custom!r}, but it must be an instance of a subclass of paceline.strategies.CustomStrategy. "
            "To choose a built-in strategy, pass fsdp_plugin, deepspeed_plugin or shard_optimizer instead."
        )
    if _overrides(custom, "state_dict") != _overrides(custom, "load_state_dict"):
        raise SettingError(f"{type(custom).__name__} needs both state_dict and load_state_dict, or neither.")


class CustomStrategyAdapter(ReplicaStrategy):
    def __init__(
        self, process: DistributedContext, precision: Precision, options: StrategyOptions, custom: CustomStrategy
    ) -> None:
        super().__init__(process, precision, options, Replicas(process.world, custom.reduce_gradients))
        self.distributed_type = distributed_type_for(process.device, process.rank_info.size)
        self.state = _CustomState(process, custom) if _overrides(custom, "state_dict") else self.state
        self._custom = custom
        self._forgotten: list[weakref.ref[nn.Module]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forgotten": []}

    def prepare_model(
        self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], place: bool, evaluation_mode: bool
    ) -> nn.Module:
        model = super().prepare_model(model, optimizers, place, evaluation_mode)
        if evaluation_mode or self.replicas.follows(model):
            return model
        self.replicas.equalise(model)
        before = set(model.parameters())
        result: object = self._custom.prepare_model(model)  # type: ignore[func-returns-value]
        if result not in (None, model) or set(model.parameters()) != before:
            raise UsageError(
                f"{type(self._custom).__name__}.prepare_model has wrapped the model or replaced its parameters, which "
                "optimizers and checkpoints would not follow. Change it in place. To shard it, use fsdp_plugin."
            )
        self.replicas.follow(model)
        return model

    def no_sync(self, model: nn.Module) -> AbstractContextManager[Any]:
        return self.replicas.paused(model)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, place: bool) -> AcceleratedOptimizer:
        prepared = super().prepare_optimizer(optimizer, place)
        prepared.add_transform(ReplicaSync(self.replicas))
        return prepared

    def before_step(self, optimizer: AcceleratedOptimizer) -> None:
        for model in (known() for known in self._forgotten):
            if model is not None and not self.replicas.follows(model):
                unreduced = set(model.parameters()).difference(self.replicas.parameters())
                if any(each.grad is not None and each in unreduced for each in optimizer.parameters()):
                    raise UsageError(
                        f"free_memory has torn {type(self._custom).__name__} down, so this model's gradients are no "
                        "longer reduced. Pass the model and its optimizer to prepare() again."
                    )
        super().before_step(optimizer)

    def teardown(self, released: Sequence[object]) -> None:
        forgotten = self.replicas.forget_models()
        if self.process.world.size > 1:
            self._forgotten += forgotten
        self._custom.teardown()


class _CustomState(StateAccess):
    def __init__(self, process: DistributedContext, custom: CustomStrategy) -> None:
        super().__init__(process)
        self._custom, self._name = custom, type(custom).__name__

    def why_all_must_save(self, optimizers: Sequence[Any]) -> str:
        return f"Each process has its own state of {self._name}"

    def get_rank_state(self, models: Sequence[nn.Module]) -> dict[str, Any]:
        return {_KEY: {"ranks": self.process.world.size, "state": self._custom.state_dict()}}

    def set_rank_state(self, models: Sequence[nn.Module], state: Mapping[str, Any], group: Group) -> None:
        saved, ranks = state.get(_KEY), self.process.world.size
        if saved is not None and saved["ranks"] == ranks:
            self._custom.load_state_dict(saved["state"])
            return
        cause = "has none" if saved is None else f"was saved on {saved['ranks']} ranks, and this job has {ranks}"
        warn(f"The state of {self._name} is not loaded: the checkpoint {cause}. Everything else is.")


def _overrides(custom: CustomStrategy, method: str) -> bool:
    return getattr(type(custom), method) is not getattr(CustomStrategy, method)
