"""The objects that a checkpoint covers."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from paceline._internal.checkpoint.dataloader_state import Positions
from paceline._internal.checkpoint.dcp import is_dtensor
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.loop.seeds import LoaderSeeds
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.zero1.sharded_optimizer import sharded_state_of
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.unwrap import extract_model_from_parallel

Hook = Callable[..., None]


@dataclass
class TrainingState:
    """An Accelerator's state.

    Attributes:
        seeds: Gives the loaders' seeds, which `free_memory` replaces.
        custom: The objects given to `register_for_checkpointing`.
    """

    loop: StepCoordinator
    seeds: Callable[[], LoaderSeeds]
    custom: list[Any] = field(default_factory=list)
    save_hooks: OrderedDict[int, Hook] = field(default_factory=OrderedDict)
    load_hooks: OrderedDict[int, Hook] = field(default_factory=OrderedDict)

    def __post_init__(self) -> None:
        self.positions = Positions(self.loop, self.custom)

    @property
    def world(self) -> Group:
        return self.loop.strategy.process.world

    @property
    def scaler(self) -> Any:
        scaling = self.loop.strategy.precision.scaling
        return scaling.scaler if scaling is not None and scaling.scaler.is_enabled() else None

    def engines(self) -> dict[int, nn.Module]:
        """Models that another library saves, together with their optimizers, by their place among all models."""
        strategy = self.loop.strategy
        models = self.loop.prepared.models if strategy.state_layout == "engine" else []
        return {
            index: model
            for index, model in enumerate(models)
            if strategy.is_prepared(model) or any(hasattr(parameter, "ds_id") for parameter in model.parameters())
        }

    def sharded_models(self) -> dict[int, nn.Module]:
        """Models that hold DTensors, by their place among all models."""
        models = self.loop.prepared.models
        if "torch.distributed.fsdp" in sys.modules and self.world.device_group is not None:
            from paceline._internal.strategies.fsdp.state_dict import reshard

            for model in models:
                reshard(model)  # After an evaluation, plain tensors stand in for the DTensors.
        return {index: model for index, model in enumerate(models) if any(map(is_dtensor, model.parameters()))}

    def give_memory_to(self, model: nn.Module) -> None:
        """A sharded model may have been prepared on the meta device, to get its values from the checkpoint."""
        if any(is_dtensor(parameter) and parameter.is_meta for parameter in model.parameters()):
            from paceline._internal.strategies.fsdp.state_dict import materialise

            materialise(model, self.loop.strategy.process.device)

    def needs_everyone(self) -> bool:
        """Whether saving and loading both need all processes."""
        optimizers = [each for each in self.loop.prepared.optimizers if sharded_state_of(each) is None]
        has_zero = any(hasattr(each.optimizer, "consolidate_state_dict") for each in optimizers)
        return has_zero or bool(self.engines() or self.sharded_models())

    def has_shares(self) -> bool:
        """Whether `shard_optimizer` has divided an optimizer. Saving then needs all processes."""
        return any(map(sharded_state_of, self.loop.prepared.optimizers))

    def whole_models(self) -> list[nn.Module]:
        """Models that every process has in full. Only these can be left to a hook, which may act on one process."""
        divided = self.engines() | self.sharded_models()
        return [model for index, model in enumerate(self.loop.prepared.models) if index not in divided]

    def numbered(self, whole: list[Any]) -> dict[int, Any]:
        """What the hooks left of the whole models, under the file numbers that the divided ones do not take."""
        divided = self.engines() | self.sharded_models()
        free = (index for index in range(len(whole) + len(divided)) if index not in divided)
        return dict(zip(free, whole, strict=False))

    def optimizers(self) -> list[AcceleratedOptimizer]:
        return [] if self.engines() else self.loop.prepared.optimizers


def bare(model: nn.Module) -> nn.Module:
    return extract_model_from_parallel(model, keep_torch_compile=False)
