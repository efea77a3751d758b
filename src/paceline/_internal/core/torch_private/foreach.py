"""torch's operators for many tensors at once, which launch far fewer kernels than a loop does."""

from __future__ import annotations

import torch


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def lerp_all(starts: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """In place."""
    torch._foreach_lerp_(starts, ends, weight)


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """In place. `factor` has no dimensions, and is on the tensors' device."""
    torch._foreach_mul_(tensors, factor)
