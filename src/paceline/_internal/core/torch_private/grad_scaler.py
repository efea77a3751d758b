"""What a `GradScaler` has found out about an optimizer's gradients."""

from __future__ import annotations

import torch
from torch.optim import Optimizer


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> list[torch.Tensor]:
    """One number for each device, which is not zero after an overflow. Empty until the gradients have been checked."""
    return list(scaler._found_inf_per_device(optimizer).values()) if scaler.is_enabled() else []
