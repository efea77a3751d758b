"""Keeping whole models on the CPU until their turn comes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from paceline._internal.bigmodel.devices import Device, as_device, default_execution_device, move
from paceline._internal.bigmodel.hooks.base import Arguments, ModelHook, add_hook_to_module, remove_hook_from_module
from paceline._internal.bigmodel.tensors import slots
from paceline._internal.runtime.devices import CPU
from paceline._internal.runtime.memory import clear_device_cache


class CpuOffload(ModelHook):
    """Moves a model to `execution_device` when it is called, and first sends the previous model back to the CPU.

    Args:
        execution_device: The device on which the forward runs. Default: this node's accelerator.
        prev_module_hook: The handle of the previous model.
    """

    def __init__(
        self, execution_device: Device | None = None, prev_module_hook: UserCpuOffloadHook | None = None
    ) -> None:
        self.execution_device = default_execution_device() if execution_device is None else execution_device
        self.prev_module_hook = prev_module_hook

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module.to(CPU)

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        previous, device = self.prev_module_hook, as_device(self.execution_device)
        # A denoiser is called in a loop, so most calls find everything in place.
        if previous is not None and not _is_on(previous.model, CPU):
            previous.offload()
            clear_device_cache()
        if not _is_on(module, device):
            module.to(device)
        return move(args, device), move(kwargs, device)


class UserCpuOffloadHook:
    """The handle that `cpu_offload_with_hook` returns.

    Args:
        model: The model.
        hook: Its `CpuOffload` hook.
    """

    def __init__(self, model: nn.Module, hook: ModelHook) -> None:
        self.model, self.hook = model, hook

    def offload(self) -> None:
        """Send the model back to the CPU."""
        self.hook.init_hook(self.model)

    def remove(self) -> None:
        """Detach the hook."""
        remove_hook_from_module(self.model)


def cpu_offload_with_hook(
    model: nn.Module, execution_device: Device | None = None, prev_module_hook: UserCpuOffloadHook | None = None
) -> tuple[nn.Module, UserCpuOffloadHook]:
    """Keep a model on the CPU until it is called. It then stays on the device until its handle offloads it.

    Args:
        model: The model. It is returned together with its handle.
        execution_device: The device on which the forward runs. Default: this node's accelerator.
        prev_module_hook: The handle of a model that is offloaded whenever this one is called.
    """
    hook = CpuOffload(execution_device, prev_module_hook)
    add_hook_to_module(model, hook, append=True)
    return model, UserCpuOffloadHook(model, hook)


def _is_on(model: nn.Module, device: torch.device) -> bool:
    return all(slot.tensor.device == device for slot in slots(model))
