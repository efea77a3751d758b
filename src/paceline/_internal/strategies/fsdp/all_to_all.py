"""An all-to-all that autograd can follow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from paceline._internal.runtime.distributed.group import Group


def exchange(group: Group, sent: list[int], received: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Send `sent[rank]` rows of each tensor to each rank, and get `received[rank]` rows from it."""
    arrived: tuple[Tensor, ...] = _Exchange.apply(group, sent, received, *tensors)  # type: ignore[no-untyped-call]
    return arrived


class _Exchange(torch.autograd.Function):
    """One node for all tensors, so that their gradients travel back in the same order on every rank."""

    @staticmethod
    def forward(context: Any, group: Group, sent: list[int], received: list[int], *tensors: Tensor) -> Any:
        context.route = group, sent, received
        arrived = tuple(group.all_to_all(each, sent, received) for each in tensors)
        wanted = context.needs_input_grad[3:]
        context.mark_non_differentiable(
            *(each for each, is_wanted in zip(arrived, wanted, strict=True) if not is_wanted)
        )
        return arrived

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        group, sent, received = context.route
        pairs = zip(gradients, context.needs_input_grad[3:], strict=True)
        return None, None, None, *(group.all_to_all(each, received, sent) if wanted else None for each, wanted in pairs)
