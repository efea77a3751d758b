"""The objects that a checkpoint covers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from paceline._internal.checkpoint.dataloader_state import Positions
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.loop.seeds import LoaderSeeds
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.state.access import Layout, StateAccess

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
        self.loop.callbacks.add(self.positions)

    @property
    def world(self) -> Group:
        return self.loop.strategy.process.world

    @property
    def scaler(self) -> Any:
        scaling = self.loop.strategy.precision.scaling
        return scaling.scaler if scaling is not None and scaling.scaler.is_enabled() else None

    @property
    def access(self) -> StateAccess:
        return self.loop.strategy.state

    def models(self, layout: Layout) -> dict[int, nn.Module]:
        """The models of one layout, by their place among all."""
        models = enumerate(self.loop.prepared.models)
        return {index: model for index, model in models if self.access.layout_of(model) == layout}

    def replicated_models(self) -> list[nn.Module]:
        """Only these can be left to a hook, which may act on one rank."""
        return list(self.models("replicated").values())

    def numbered(self, replicated: list[Any]) -> dict[int, Any]:
        """What the hooks left of the replicated models, under the file numbers that the others do not take."""
        taken = self.models("engine") | self.models("dtensor")
        free = (index for index in range(len(replicated) + len(taken)) if index not in taken)
        return dict(zip(free, replicated, strict=False))

    def optimizers(self) -> list[AcceleratedOptimizer]:
        """An engine saves its optimizer together with its model."""
        return [] if self.models("engine") else self.loop.prepared.optimizers
