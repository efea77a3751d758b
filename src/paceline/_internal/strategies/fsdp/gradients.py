"""Gradients that are split in several ways at once: their norm, their overflow and their optimizer step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from paceline._internal.core.torch_private.dtensor import is_dtensor, local_tensor
from paceline._internal.core.torch_private.foreach import multiply_all
from paceline._internal.core.torch_private.grad_scaler import UnscalingGradScaler, scaling_to_host
from paceline._internal.optim.step import Proceed, Stage, StepCall, StepTransform
from paceline._internal.runtime.distributed.group import Group


def local_gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [local_tensor(each.grad) for each in parameters if each.grad is not None]


def gradient_norm(parameters: Sequence[torch.Tensor], norm_type: float, world: Group) -> torch.Tensor:
    """The norm of the whole gradients, with one reduction whatever their layouts."""
    by_copies: dict[int, list[torch.Tensor]] = {}
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if is_dtensor(gradient) and any(each.is_partial() for each in gradient.placements):
            assert is_dtensor(parameter)
            gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
        part = local_tensor(gradient)
        if part.numel():
            by_copies.setdefault(world.size // _count_shards(gradient), []).append(part)
    norms = {copies: torch.nn.utils.get_total_norm(parts, norm_type).float() for copies, parts in by_copies.items()}
    zero = torch.zeros((), device=world.device)
    if math.isinf(norm_type):
        largest = torch.stack([zero, *(norm.to(world.device) for norm in norms.values())]).max()
        # Backends do not all carry NaN through a maximum.
        return world.all_reduce(largest.nan_to_num(math.inf, math.inf), "max")
    power = sum((norm.to(world.device) ** norm_type / copies for copies, norm in norms.items()), zero)
    return world.all_reduce(power) ** (1 / norm_type)


def _count_shards(tensor: torch.Tensor) -> int:
    if not is_dtensor(tensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def scale(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    for device in {each.device for each in tensors}:
        multiply_all([each for each in tensors if each.device == device], factor.to(device))


def average_gradients(parameters: Sequence[torch.Tensor], group: Group) -> None:
    """Do DDP's job for the weights that FSDP leaves whole. Doing it twice changes nothing."""
    trainable = [each for each in parameters if each.requires_grad]
    if not trainable or group.size == 1:
        return
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in trainable]
    parts = [local_tensor(each) for each in gradients]
    used = torch.tensor([float(each.grad is not None) for each in trainable]).to(parts[0].device)
    flat = group.all_reduce(torch.cat([*(part.flatten() for part in parts), used])) / group.size
    *means, used = flat.split([*(part.numel() for part in parts), len(trainable)])
    for index, parameter in enumerate(trainable):
        parts[index].copy_(means[index].view_as(parts[index]))
        if parameter.grad is None and used[index]:
            parameter.grad = gradients[index]


class ShardedGradScaler(UnscalingGradScaler):
    """Each rank sees only its shards' overflows, and all must skip the same steps."""

    world: Group

    @classmethod
    def replacing(cls, scaler: torch.amp.GradScaler, world: Group) -> ShardedGradScaler:
        sharded = cls.__new__(cls)
        vars(sharded).update(vars(scaler), world=world)
        return sharded

    def __getstate__(self) -> dict[str, Any]:
        """Process groups cannot be copied. The strategy gives a copy its own."""
        return super().__getstate__() | {"world": None}

    def gradients_of(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        return local_gradients(each for group in optimizer.param_groups for each in group["params"])

    def agree(self, overflows: torch.Tensor) -> torch.Tensor:
        return self.world.all_reduce(overflows, "max")


class StepByMesh(StepTransform):
    """torch's multi-tensor kernels refuse a list of tensors on different meshes, so step one mesh at a time."""

    stage = Stage.MESHES

    def step(self, proceed: Proceed, call: StepCall) -> Any:
        whole, parts = call.optimizer.param_groups, []
        for group in whole:
            by_mesh: dict[object, list[torch.Tensor]] = {}
            for parameter in group["params"]:
                by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
            parts += [{**group, "params": each} for each in by_mesh.values()] or [group]
        if hasattr(call.optimizer, "found_inf") and any(each.is_cpu for group in whole for each in group["params"]):
            scaling_to_host(call.optimizer)
        call.optimizer.param_groups = parts if len(parts) > len(whole) else whole
        try:
            return proceed(call)
        finally:
            call.optimizer.param_groups = whole
