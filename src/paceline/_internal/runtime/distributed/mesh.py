"""The ranks, laid out on named axes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch.distributed as dist

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private.distributed import flatten_mesh
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed import new_groups
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.process import DistributedContext

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The busiest axis comes last, so that its ranks are neighbours on one node.
AXES = ("pp", "dp_replicate", "dp_shard", "cp", "sp", "tp")
_JOINED_AXES = {
    "dp": ("dp_replicate", "dp_shard"),
    "dp_shard_cp": ("dp_shard", "cp"),
    "dp_cp": ("dp_replicate", "dp_shard", "cp"),
    "stage": AXES[1:],
}


def connected(joined: DistributedContext) -> DistributedContext:
    """The context, with a torch process group even if it is alone. FSDP and DeepSpeed need one."""
    if joined.world.device_group is not None:
        return joined
    if joined.device.type == "mps" or not dist.is_available():
        raise UnsupportedError(f"Sharded training needs torch.distributed on {joined.device}. Pass --cpu to try it.")
    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(joined.device)
        store = dist.HashStore()  # type: ignore[attr-defined]
        backend = backend if dist.is_backend_available(backend) else "gloo"
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    return process.init(cpu=joined.device.type == "cpu")


class Mesh:
    """One `DeviceMesh`, with the groups that Paceline itself talks over. Every rank must build it.

    Attributes:
        device_mesh: Has `dp_shard`, every axis longer than 1, and the joined axes `dp`, `dp_shard_cp` and `dp_cp`.
    """

    def __init__(self, joined: DistributedContext, sizes: Mapping[str, int]) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self._process = joined
        self.sizes = {axis: sizes.get(axis, 1) for axis in AXES}
        names = tuple(axis for axis in AXES if self.sizes[axis] > 1 or axis == "dp_shard")
        shape = tuple(self.sizes[name] for name in names)
        self.device_mesh = init_device_mesh(joined.device.type, shape, mesh_dim_names=names)
        self._views = {name: self.device_mesh[name] for name in names}
        for name, parts in _JOINED_AXES.items():
            if name != "stage" or "pp" in names:
                present = tuple(part for part in parts if part in names)
                self._views[name] = flatten_mesh(self.device_mesh[present], name)
        for view in self._views.values():
            new_groups.follow_world_timeout(joined.world, view.get_group())
        self._by_ranks: dict[tuple[int, ...], Group] = {}
        self._groups = {name: self._wrap(name) for name in ("dp", "dp_cp", "cp", "tp", "pp", "stage")}

    def __getitem__(self, axis: str) -> DeviceMesh:
        return self._views[axis]

    def group(self, axis: str) -> Group:
        """This rank's neighbours along `dp`, `dp_cp`, `cp`, `tp` or `pp`, or all ranks of its pipeline `stage`."""
        return self._groups[axis]

    def rank(self, axis: str) -> int:
        return self._views[axis].get_local_rank() if axis in self._views else 0

    def for_fsdp(self) -> DeviceMesh:
        shards = "dp_shard_cp" if self.sizes["cp"] > 1 else "dp_shard"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Slicing a flattened dim")
            return self.device_mesh[("dp_replicate", shards) if self.sizes["dp_replicate"] > 1 else shards]

    def _wrap(self, axis: str) -> Group:
        size, world = math.prod(self.sizes[part] for part in _JOINED_AXES.get(axis, (axis,))), self._process.world
        if size == world.size:
            return world
        if size == 1:
            return Group(device=world.device)
        ranks = tuple(dist.get_process_group_ranks(self[axis].get_group()))
        if ranks not in self._by_ranks:  # Axes often have the same ranks, and a gloo group holds a socket for each.
            self._by_ranks[ranks] = new_groups.subgroup(world, self[axis].get_group())
        return self._by_ranks[ranks]


_meshes: dict[tuple[object, ...], Mesh] = {}


def mesh_of(joined: DistributedContext, sizes: Mapping[str, int]) -> Mesh:
    """The mesh of these sizes. Its groups hold sockets and device memory, so each is built once."""
    joined = connected(joined)
    key = (joined.world.device_group, joined.device, *(sizes.get(axis, 1) for axis in AXES))
    if key not in _meshes:
        for stale in [each for each in _meshes if each[0] is not key[0]]:
            del _meshes[stale]
        _meshes[key] = Mesh(joined, sizes)
    return _meshes[key]
