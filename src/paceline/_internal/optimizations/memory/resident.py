"""The memory that training holds between its steps, and how much a device has."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from paceline._internal.core.nested import tensors_in
from paceline._internal.core.resources import total_ram
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.optimizations.memory.meter import bytes_of, storages_of
from paceline._internal.runtime.devices import device_module

# Tensors of each weight's size in an optimizer's state. Adam and most others have two.
_STATES = {"SGD": 0, "Adafactor": 0, "Adagrad": 1, "ASGD": 1, "Lion": 1, "Muon": 1, "RMSprop": 1}
_FURTHER_STATES = {"SGD": ("momentum",), "RMSprop": ("momentum", "centered")}


def capacity(device: torch.device, ranks_on_node: int) -> int:
    """The ranks on a CPU share its memory."""
    if device.type == "cpu":
        return total_ram() // ranks_on_node
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return int(device_module(device).get_device_properties(device).total_memory)


def weights_and_gradients(loop: StepCoordinator) -> int:
    """With all else that is on an accelerator now, except the optimizers' state. Accumulation keeps the gradients."""
    device, models = loop.strategy.process.device, loop.prepared.models
    weights = list({each: None for model in models for each in model.parameters()})
    stepped = [each for _, group in _groups(loop) for each in group["params"]]
    shards = [getattr(each, "ds_tensor", each) for each in weights]  # ZeRO 3 leaves the parameter itself empty.
    trainable = [shard for shard, each in zip(shards, weights, strict=True) if each.requires_grad]
    gradients = sum(local_tensor(each).nbytes for each in trainable if each.device.type == device.type)
    wrappers = [each for model in models for each in model.modules() if hasattr(each, "gradient_as_bucket_view")]
    buckets = [(each, sum(p.nbytes for p in each.parameters() if p.requires_grad)) for each in wrappers]
    if device.type == "cpu":
        buffers = [each for model in models for each in model.buffers()]
        held = bytes_of(storages_of([*shards, *stepped, *buffers], device)) + sum(size for _, size in buckets)
    else:
        states = tensors_in([list(optimizer.state.values()) for optimizer, _ in _groups(loop)])
        apart = [] if any(each.gradient_as_bucket_view for each in wrappers) else [each.grad for each in weights]
        held = torch.accelerator.memory_allocated(device) - bytes_of(storages_of(states + tensors_in(apart), device))
    return held + gradients - sum(size for each, size in buckets if each.gradient_as_bucket_view)


def optimizer_state(loop: StepCoordinator) -> int:
    """As it is, or by the optimizer's class if it has not stepped yet."""
    device, strategy, total = loop.strategy.process.device, loop.strategy, 0.0
    for optimizer, group in _groups(loop):
        weights = [each for each in group["params"] if each.requires_grad]
        if any(optimizer.state.values()):
            total += bytes_of(storages_of(tensors_in([optimizer.state.get(each) for each in weights]), device))
        else:
            size = sum(_state_bytes(optimizer, group, each) for each in weights if each.device.type == device.type)
            total += size / (strategy.data_group.size if strategy.shards_optimizer else 1)
    return int(total)


def _groups(loop: StepCoordinator) -> list[tuple[Any, dict[str, Any]]]:
    optimizers = (each.optimizer for each in loop.prepared.optimizers)
    # DeepSpeed's own holds torch's.
    inner = (getattr(each, "optimizer", each) for each in optimizers)
    return [(each, group) for each in inner for group in each.param_groups]


def _state_bytes(optimizer: Any, group: dict[str, Any], weight: Tensor) -> int:
    name, shard = type(optimizer).__name__, local_tensor(weight)
    count = next((number for start, number in _STATES.items() if name.removeprefix("Paged").startswith(start)), 2)
    count += sum(bool(group.get(option)) for option in _FURTHER_STATES.get(name, ("amsgrad",)))
    has_8_bits = "8bit" in name or getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8
    return count * shard.numel() * (1 if has_8_bits else shard.element_size())
