"""Parameters that an optimizer trains, but that belong to no prepared model, such as a loss's learned temperature."""

from __future__ import annotations

import torch

from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.loop.prepared import Prepared
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.gradient_averaging import average_gradients


class LooseParameters:
    """No strategy averages their gradients, which `global_batch_size` needs."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._seen: list[int] = []
        self._loose: list[torch.Tensor] = []

    def average(self, group: Group) -> None:
        """All ranks call, after each backward pass of a step's last batch."""
        prepared = self._prepared
        trained = [parameter for optimizer in prepared.optimizers for parameter in optimizer.parameters()]
        if (seen := list(map(id, (*trained, *prepared.models)))) != self._seen:
            covered = {parameter for model in prepared.models for parameter in model.parameters()}
            loose = [each for each in dict.fromkeys(trained) if each not in covered and not is_dtensor(each)]
            known, self._seen, self._loose = set(self._loose), seen, loose
            for parameter in loose:
                if parameter not in known:
                    group.broadcast(parameter.data)
        if self._loose:
            average_gradients(self._loose, [each.grad is not None for each in self._loose], group)
