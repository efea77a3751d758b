"""State that holds DTensors, through torch.distributed.checkpoint.

The tensors go into a folder of torch's format. Everything around them goes into `structure.pt`, where tensors on the
meta device mark their places.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.manifest import stays_inside
from paceline._internal.core.nested import is_container, rebuild, tensors_in
from paceline._internal.runtime.distributed.group import Group

Address = tuple[Any, ...]

_METADATA_TYPES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def is_dtensor(value: object) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def is_sharded(state: Any) -> bool:
    return any(map(is_dtensor, tensors_in(state)))


def map_tensors(function: Callable[[Address, Any], Any], state: Any, address: Address = ()) -> Any:
    """The same structure, with `function(address, tensor)` in place of each tensor."""
    if isinstance(state, torch.Tensor):
        return function(address, state)
    if not is_container(state):
        return state
    items = state.items() if isinstance(state, Mapping) else enumerate(state)
    return rebuild(state, [map_tensors(function, value, (*address, key)) for key, value in items])


def key_of(root: str, address: Address) -> str:
    return ".".join(map(str, (root, *address)))


def split(root: str, state: Any) -> tuple[Any, Any, list[torch.Tensor]]:
    """The structure, torch's plan for writing this process's tensors, and their local parts in the plan's order."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.tensor import Replicate

    tensors: dict[str, torch.Tensor] = {}
    addresses: dict[str, Address] = {}

    def take(address: Address, tensor: Any) -> torch.Tensor:
        key = key_of(root, address)
        if key in tensors:
            raise CheckpointError(f"Two tensors of a sharded state are both called {key}. Rename one.")
        if is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):
            tensor = tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
        tensors[key], addresses[key] = tensor.detach(), (root, *map(str, address))
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    structure = map_tensors(take, state)
    planner = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(tensors)
    plan = dataclasses.replace(planner.create_local_plan(), planner_data=addresses)
    return structure, plan, [_plain(planner.resolve_data(item)) for item in plan.items]


def write(folder: Path, plan: Any, parts: list[torch.Tensor], group: Group) -> None:
    """Write what `split` gave. All processes call, and a failure on one raises on all."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    by_index = {item.index: part for item, part in zip(plan.items, parts, strict=True)}

    class Planned(DefaultSavePlanner):
        def create_local_plan(self) -> Any:
            return plan

        def resolve_data(self, write_item: Any) -> torch.Tensor:
            return by_index[write_item.index]

    # This goes into the metadata, where the staging folder's path would mean nothing.
    class Writer(FileSystemWriter):
        @property
        def checkpoint_id(self) -> str:
            return folder.name

    try:
        writer = Writer(folder, sync_files=False, per_thread_copy_ahead=0)
        planner = Planned(dedup_save_to_lowest_rank=True)
        save({}, storage_writer=writer, planner=planner, process_group=group.cpu_group)
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank} did not write {folder.name}: {cause}") from None


class Reader:
    """Reads any part of the saved tensors, without help from other processes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metadata = read_metadata(folder)

    def placeholders(self, root: str) -> dict[str, torch.Tensor]:
        """The structure of a flat state, for a folder that does not come with one."""
        return {
            key.removeprefix(f"{root}."): torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for key, entry in self._metadata.state_dict_metadata.items()
            if hasattr(entry, "size")
        }

    def fill(self, tensors: dict[str, torch.Tensor]) -> None:
        from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        reader, planner = FileSystemReader(self._folder), DefaultLoadPlanner(flatten_state_dict=False)
        for key in tensors:
            if not hasattr(self._metadata.state_dict_metadata.get(key), "size"):  # torch would unpickle anything else.
                raise CheckpointError(f"{self._folder} has no tensor {key}. Load another checkpoint.")
        planner.set_up_planner(tensors, self._metadata)
        reader.set_up_storage_reader(self._metadata, is_coordinator=False)
        reader.read_data(planner.create_local_plan(), planner).wait()


def read_metadata(folder: Path) -> Any:
    """The `.metadata` of a folder in torch's format. torch itself would run any code that is pickled in it."""
    metadata = _MetadataUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
    for entry in metadata.storage_data.values():
        if not stays_inside(entry.relative_path):
            raise CheckpointError(f"{folder}/.metadata names {entry.relative_path}, which lies outside the checkpoint.")
    return metadata


def copy_own_part(whole: torch.Tensor, target: Any) -> None:
    """Fill a DTensor from the whole tensor, which every process has."""
    if target.device_mesh.get_coordinate() is None:
        return
    (chunk,) = target.__create_chunk_list__()
    part = whole[tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))]
    if part.numel():
        target.to_local().copy_(part)


def replicated_beside(parameter: Any, saved: torch.Tensor) -> torch.Tensor:
    """An empty DTensor like `saved`, which every process that has a part of `parameter` has in full."""
    from torch.distributed.tensor import DTensor

    local = torch.empty(saved.shape, dtype=saved.dtype, device=parameter.device)
    return DTensor.from_local(local, parameter.device_mesh, run_check=False)


def _plain(part: Any) -> torch.Tensor:
    """Local parts may be wrappers, such as those of float8 training."""
    if type(part) is torch.Tensor:
        return part
    return torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_TYPES.get(module, ()):
            raise CheckpointError(f"A .metadata file refers to {module}.{name}. torch never writes that: distrust it.")
        return super().find_class(module, name)
