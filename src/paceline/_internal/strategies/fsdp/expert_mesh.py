"""The ranks of a mesh, laid out once more for the experts."""

from __future__ import annotations

import weakref

from torch.distributed.device_mesh import init_device_mesh

from paceline._internal.runtime.distributed import new_groups
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.mesh import Mesh


class ExpertMesh:
    """The ranks that hold one copy of a layer form groups of `ep_size` neighbours. Every rank must build it.

    Attributes:
        experts: This rank's group, each of whose ranks has other experts.
        group: The same ranks, to exchange tokens with.
        for_fsdp: The ranks that have the same experts as this one.
    """

    def __init__(self, mesh: Mesh, size: int, world: Group) -> None:
        copies, shards = (
            mesh.sizes["dp_replicate"],
            mesh.sizes["dp_shard"] * mesh.sizes["cp"] * mesh.sizes["tp"] // size,
        )
        sizes = {
            "ep_stage": world.size // (copies * shards * size),
            "ep_replicate": copies,
            "ep_shard": shards,
            "ep": size,
        }
        sizes = {name: each for name, each in sizes.items() if each > 1 or name == "ep_shard"}
        whole = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for each in whole.get_all_groups():
            new_groups.follow_world_timeout(world, each)
        self.experts = whole["ep"]
        self.for_fsdp = whole[("ep_replicate", "ep_shard") if copies > 1 else "ep_shard"]
        # Only tensors on the device travel here, so it needs no gloo group beside it.
        self.group = Group.of(self.experts.get_group(), self.experts.get_group(), world.device)


_built: weakref.WeakKeyDictionary[Mesh, dict[int, ExpertMesh]] = weakref.WeakKeyDictionary()


def expert_mesh(mesh: Mesh, size: int, world: Group) -> ExpertMesh:
    """Its groups hold sockets and device memory, so each is built once."""
    by_size = _built.setdefault(mesh, {})
    if size not in by_size:
        by_size[size] = ExpertMesh(mesh, size, world)
    return by_size[size]
