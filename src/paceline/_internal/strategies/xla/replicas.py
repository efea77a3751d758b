"""Putting a model on an XLA device, and keeping the ranks' copies of it equal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import UsageError
from paceline._internal.runtime import xla
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.replicas import Replicas


def move_model(model: nn.Module, device: torch.device, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """`Module.to` makes new parameters on XLA, which unties weights and leaves optimizers with the old ones."""
    if any(parameter.device.type == "xla" for parameter in model.parameters()):
        _tie_again(model, optimizers)
    for name, parameter in model.named_parameters():
        if parameter.device == device:
            continue
        gradient, parameter.grad = parameter.grad, None
        moved = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
        moved.__class__ = type(parameter)
        vars(moved).update(vars(parameter))
        try:
            torch.utils.swap_tensors(parameter, moved)
        except RuntimeError as error:
            parameter.grad = gradient
            raise UsageError(
                f"{name} cannot move to {device}, since something still refers to it ({error}). Delete the outputs "
                "of earlier forward passes, or prepare the model before running it."
            ) from None
        parameter.grad = None if gradient is None else gradient.to(device)
    model.to(device)


def _tie_again(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """The script has moved the model itself. A transformers model knows what was tied."""
    before = set(model.parameters())
    for module in model.modules():
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False) and hasattr(module, "tie_weights"):
            module.tie_weights()  # type: ignore[operator]
    dropped = before - set(model.parameters())
    for optimizer in optimizers if dropped else ():
        for group in optimizer.param_groups:
            group["params"][:] = [parameter for parameter in group["params"] if parameter not in dropped]


class XlaReplicas(Replicas):
    def __init__(self, group: Group) -> None:
        super().__init__(group, self._average)

    def holds_stale_copies(self, parameters: list[torch.Tensor]) -> bool:
        """Whether these are what a move to the device has left behind."""
        if not parameters or any(each.device.type == "xla" or each.grad is not None for each in parameters):
            return False
        return set(self.parameters()).isdisjoint(parameters)

    def _average(self, parameters: list[torch.Tensor]) -> None:
        kinds: dict[tuple[torch.device, torch.dtype], list[Any]] = {}
        for parameter in parameters:
            kinds.setdefault((parameter.device, parameter.dtype), []).append(parameter.grad)
        for gradients in kinds.values():
            if gradients[0].device.type == "xla" and xla.links_devices():
                xla.average_over_devices(gradients)
            else:
                self._average_on_host(gradients)

    def _average_on_host(self, gradients: list[torch.Tensor]) -> None:
        flat = torch.cat([gradient.flatten() for gradient in xla.on_host(gradients)])
        parts = (self.group.all_reduce(flat) / self.group.size).split([each.numel() for each in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape).to(gradient.device))
