"""Loss scaling for fp16, with any number of optimizers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer


class LossScaling:
    """Drives one `GradScaler`.

    A step changes the scale, and makes the scaler forget who is unscaled, while other optimizers may still hold
    gradients. So after each change those gradients are brought to the new scale.
    """

    def __init__(self, scaler: torch.amp.GradScaler, device: torch.device) -> None:
        self.scaler = scaler
        self._device = device
        self._unscaled: list[Optimizer] = []

    def scale(self, loss: torch.Tensor, optimizers: Iterable[Optimizer]) -> torch.Tensor:
        if self._unscaled:  # The loop unscaled, and then left out the step.
            self._update([each for each in optimizers if _gradients(each)])
        return self.scaler.scale(loss)

    def unscale(self, optimizer: Optimizer) -> None:
        if optimizer not in self._unscaled and _gradients(optimizer):
            self.scaler.unscale_(optimizer)
            self._unscaled.append(optimizer)

    def step(self, optimizer: Optimizer, others: Iterable[Optimizer]) -> tuple[Any, torch.Tensor | bool]:
        """Step unless a gradient overflowed. Returns the optimizer's result, and whether one did."""
        if not _gradients(optimizer):
            return optimizer.step(), False
        result = self.scaler.step(optimizer)
        before, after = self._update([each for each in others if each is not optimizer])
        return result, after < before

    def _update(self, holders: list[Optimizer]) -> tuple[torch.Tensor, torch.Tensor]:
        one = torch.ones((), device=self._device)
        before = self.scaler.scale(one)
        self.scaler.update()
        after = self.scaler.scale(one)
        for optimizer in holders:
            factor = after if optimizer in self._unscaled else after / before
            for gradient in _gradients(optimizer):
                gradient.mul_(factor.to(gradient.device))
        self._unscaled.clear()
        return before, after


def _gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
