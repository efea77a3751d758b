"""The objects that an Accelerator has prepared."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import nn

from paceline._internal.data.loader import PreparedLoader
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.scheduler import AcceleratedScheduler


@dataclass
class Prepared:
    """The lists keep their identity for life, because schedulers and callers hold them."""

    models: list[nn.Module] = field(default_factory=list)
    optimizers: list[AcceleratedOptimizer] = field(default_factory=list)
    schedulers: list[AcceleratedScheduler] = field(default_factory=list)
    loaders: list[PreparedLoader] = field(default_factory=list)

    def clear(self) -> None:
        for objects in (self.models, self.optimizers, self.schedulers, self.loaders):
            objects.clear()

    def parameters(self, frozen_too: bool = False) -> list[torch.Tensor]:
        """Every trainable tensor, once. One that is frozen for now may still hold a gradient."""
        found: dict[torch.Tensor, None] = {p: None for model in self.models for p in model.parameters()}
        found.update((p, None) for optimizer in self.optimizers for p in optimizer.parameters())
        return [parameter for parameter in found if frozen_too or parameter.requires_grad]
