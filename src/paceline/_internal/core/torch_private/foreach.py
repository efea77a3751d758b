"""torch's operators for many tensors at once, which launch far fewer kernels than a loop does."""

from __future__ import annotations

import torch


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """In place. `factor` has no dimensions, and is on the tensors' device."""
    torch._foreach_mul_(tensors, factor)
