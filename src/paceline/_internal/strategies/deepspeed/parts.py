"""ZeRO gives each rank a range of a flattened weight, with master values in fp32."""

from __future__ import annotations

import importlib
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.deepspeed.lifetime import living_engines
from paceline._internal.strategies.deepspeed.partitions import Fragment, partitions_of
from paceline._internal.strategies.state.parts import WeightPart, whole

_MASTERS = "_paceline_masters"
_Master = tuple[torch.Tensor, Fragment]


def part_of(weight: Any, world: Group) -> WeightPart:
    if not getattr(weight, "allreduce", True) or getattr(weight, "tensor_model_parallel", False):
        raise UnsupportedError(
            "DeepSpeed's experts and tensor parallelism give the ranks different weights under one name, which "
            "WeightAverage and save_trainable_only cannot tell apart. Use parallelism_config, without DeepSpeed."
        )
    if hasattr(weight, "ds_id"):
        return _Partition(weight, world)
    for engine in living_engines():
        if weight in (masters := _masters_of(engine)):
            return _MasterFragment(weight, world, masters[weight])
    return WeightPart(weight)


def _masters_of(engine: Any) -> dict[torch.Tensor, _Master | None]:
    """For each weight with master values below stage 3, this rank's part of them. The layout never changes."""
    if _MASTERS not in vars(engine):
        masters: dict[torch.Tensor, _Master | None] = {}
        has_masters = (
            getattr(engine, "basic_optimizer", None) is not None and engine.optimizer is not engine.basic_optimizer
        )
        if has_masters and not engine.zero_optimization_partition_weights():
            masters = {each: None for each in engine.module.parameters() if hasattr(each, "_hp_mapping")}
            masters |= {at.parameter: (each.master, at) for each in partitions_of(engine) for at in each.fragments}
        vars(engine)[_MASTERS] = masters
    found: dict[torch.Tensor, _Master | None] = vars(engine)[_MASTERS]
    return found


def release_gathered(model: nn.Module) -> None:
    """Stage 3 keeps small weights whole, and prefetches others. Those copies would outlast a change of the shards."""
    for optimizer in {getattr(each, "_z3_optimizer", None) for each in model.parameters()} - {None}:
        optimizer.empty_partition_cache()  # type: ignore[union-attr]
        optimizer.invalidate_secondary_tensor()  # type: ignore[union-attr]


class _FlatPart(WeightPart):
    weight: Any

    def __init__(self, weight: Any, world: Group, shape: Any, start: int, length: int, group: Any) -> None:
        self.weight, self.shape, self.layout = weight, tuple(shape), (tuple(shape), start, length)
        self._world, self._group, self._start, self._length = world, group, start, length

    def new_copy(self, dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
        values = self.values()
        return values.detach().to(device or values.device, dtype, copy=True)

    def for_checkpoint(self, copy: torch.Tensor) -> torch.Tensor:
        """Each rank gets some rows, on the CPU. One weight at a time is whole."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import Shard, distribute_tensor

        joined, world = self._joined(copy), self._world
        if joined.ndim and world.size > 1:
            mesh = DeviceMesh.from_group(world.device_group, world.device.type)  # type: ignore[arg-type]
            joined = distribute_tensor(joined, mesh, [Shard(0)], src_data_rank=None)
        return joined.to("cpu", copy=True)

    def load(self, copy: torch.Tensor, saved: torch.Tensor) -> None:
        copy.copy_(whole(saved).flatten()[self._start : self._start + self._length])

    def _joined(self, copy: torch.Tensor) -> torch.Tensor:
        joined = torch.zeros(math.prod(self.shape), dtype=copy.dtype, device=self._world.device)
        joined[self._start : self._start + self._length] = copy
        if self._group is not None:
            dist.all_reduce(joined, group=self._group)
        return joined.view(self.shape)


class _MasterFragment(_FlatPart):
    """Below stage 3 the weight is whole. Its master values are divided if it has a group."""

    def __init__(self, weight: Any, world: Group, master: _Master | None) -> None:
        self._master: torch.Tensor
        self._master, at = master or (weight.new_empty(0), Fragment(weight, 0, 0, 0))
        self._offset = at.offset
        super().__init__(weight, world, weight.shape, at.start, at.numel, getattr(weight, "_dp_group", None))

    def values(self) -> torch.Tensor:
        return self._master.detach().view(-1)[self._offset : self._offset + self._length]

    def assign(self, copy: torch.Tensor) -> None:
        self.memory().copy_(self._joined(copy.to(self.weight.dtype)))


class _Partition(_FlatPart):
    """Stage 3. The last partitions end in padding."""

    def __init__(self, weight: Any, world: Group) -> None:
        if getattr(weight.ds_tensor, "final_location", None) == "nvme":
            raise UnsupportedError(
                "WeightAverage and save_trainable_only cannot read weights that DeepSpeed has offloaded to NVMe. "
                "Offload them to the CPU instead."
            )
        size, group = weight.ds_tensor.ds_numel, weight.ds_process_group
        start = min(size * dist.get_rank(group), weight.ds_numel)
        super().__init__(weight, world, weight.ds_shape, start, min(size, weight.ds_numel - start), group)

    @property
    def place(self) -> tuple[int, ...]:
        return self._start, self._length

    def memory(self) -> torch.Tensor:
        memory: torch.Tensor = self.weight.ds_tensor.data[: self._length]
        return memory

    def values(self) -> torch.Tensor:
        read_master = importlib.import_module("deepspeed.utils").safe_get_local_fp32_param
        master = read_master(self.weight) if hasattr(self.weight, "_z3_optimizer") else None
        return self.memory() if master is None else master[: self._length]

    def block(self) -> tuple[torch.Tensor, list[int]]:
        if not self.shape:
            return self.memory().sum(dtype=self.memory().dtype), []
        width = max(math.prod(self.shape[1:]), 1)
        row, before = divmod(self._start, width)
        rows = nn.functional.pad(self.memory(), (before, -(before + self._length) % width))
        return rows.view(len(rows) // width, *self.shape[1:]), [row] + [0] * len(self.shape[1:])
