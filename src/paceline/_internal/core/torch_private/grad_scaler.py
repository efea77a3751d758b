"""What a `GradScaler` has found out about an optimizer's gradients, and how it unscales them."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> list[torch.Tensor]:
    """One number for each device, which is not zero after an overflow. Empty until the gradients have been checked."""
    return list(scaler._found_inf_per_device(optimizer).values()) if scaler.is_enabled() else []


class UnscalingGradScaler(torch.amp.GradScaler):
    """A scaler whose subclass chooses the tensors to unscale, and has the last word on whether they overflowed."""

    def gradients_of(self, optimizer: Optimizer) -> list[torch.Tensor]:
        raise NotImplementedError

    def agree(self, overflows: torch.Tensor) -> torch.Tensor:
        """`overflows` is on the scaler's device, and is not zero after an overflow."""
        raise NotImplementedError

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> Any:
        holders = []
        for gradient in self.gradients_of(optimizer):
            holders.append(gradient.detach())
            holders[-1].grad = gradient
        # torch copies its two numbers to each gradient's device without waiting, which is safe only from the CPU.
        device = "cpu" if any(each.is_cpu for each in holders) else found_inf.device
        stand_in: Any = SimpleNamespace(param_groups=[{"params": holders}])
        found = super()._unscale_grads_(stand_in, inv_scale.to(device), found_inf.to(device), allow_fp16)
        overflows = sum((each.to(found_inf.device) for each in found.values()), found_inf)
        return {found_inf.device: self.agree(overflows).clamp(max=1)}


def scaling_to_host(optimizer: Optimizer) -> None:
    """For a fused step on CPU tensors, which would read the scaler's numbers before their copies have arrived."""
    for name in ("grad_scale", "found_inf"):
        if isinstance(number := vars(optimizer).get(name), torch.Tensor):
            vars(optimizer)[name] = number.cpu()
