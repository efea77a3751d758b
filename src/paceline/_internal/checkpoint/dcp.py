"""State that holds DTensors, through torch.distributed.checkpoint.

The tensors go into a folder of torch's format. Everything around them goes into `structure.pt`, where tensors on the
meta device mark their places.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.manifest import stays_inside
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private.dcp import METADATA_TYPES, read_into, unflatten
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.state.elsewhere import is_elsewhere
from paceline._internal.strategies.state.saved import Address, Destination, SavedState, map_tensors, outline_of


def is_sharded(state: Any) -> bool:
    return any(is_dtensor(each) or is_elsewhere(each) for each in tensors_in(state))


def key_of(root: str | None, address: Address) -> str:
    return ".".join(map(str, address if root is None else (root, *address)))


def split(root: str, state: Any) -> tuple[Any, Any, list[torch.Tensor]]:
    """The structure, torch's plan for writing this rank's tensors, and their local shards in the plan's order."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.tensor import Replicate

    tensors: dict[str, torch.Tensor] = {}
    addresses: dict[str, Address] = {}

    def take(address: Address, tensor: Any) -> None:
        if is_elsewhere(tensor):
            return
        key = key_of(root, address)
        if key in tensors:
            raise CheckpointError(f"Two tensors of a sharded state are both called {key}. Rename one.")
        if is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):
            tensor = tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
        tensors[key], addresses[key] = tensor.detach(), (root, *map(str, address))

    map_tensors(take, state)
    planner = DefaultSavePlanner(flatten_state_dict=False)
    planner.set_up_planner(tensors)
    plan = dataclasses.replace(planner.create_local_plan(), planner_data=addresses)
    return outline_of(state), plan, [_plain(planner.resolve_data(item)) for item in plan.items]


def plan_flattened(root: str, state: Any) -> tuple[Any, list[Any]]:
    """A plan and its parts for a folder without `structure.pt`, in which torch pickles each other value by itself."""
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    planner = DefaultSavePlanner()
    planner.set_up_planner({root: map_tensors(lambda _, each: each if is_elsewhere(each) else each.detach(), state)})
    plan = planner.create_local_plan()
    plan = dataclasses.replace(plan, items=[i for i in plan.items if not is_elsewhere(planner.state_dict[i.index.fqn])])
    return plan, [_plain(planner.resolve_data(item)) for item in plan.items]


def write(folder: Path, plan: Any, parts: list[Any], group: Group, syncs: bool = False) -> None:
    """Write the parts of a plan. All ranks call, and a failure on one raises on all."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    by_index = {item.index: part for item, part in zip(plan.items, parts, strict=True)}

    class Planned(DefaultSavePlanner):
        def create_local_plan(self) -> Any:
            return plan

        def resolve_data(self, write_item: Any) -> Any:
            return by_index[write_item.index]

    # This goes into the metadata, where the staging folder's path would mean nothing.
    class Writer(FileSystemWriter):
        @property
        def checkpoint_id(self) -> str:
            return folder.name

    try:
        writer = Writer(folder, sync_files=syncs, per_thread_copy_ahead=0)
        planner = Planned(dedup_save_to_lowest_rank=True)
        save({}, storage_writer=writer, planner=planner, process_group=group.cpu_group)
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"rank {rank} did not write {folder.name}: {cause}") from None


class Reader(SavedState):
    """Reads any part of a folder's tensors, without help from other ranks.

    Args:
        root: The key that the folder holds the state under. None gives all that it holds.
        outline: The content of `structure.pt`, if the folder has one.
    """

    def __init__(self, folder: Path, source: str, root: str | None, outline: Any = None) -> None:
        self.source, self._folder, self._root = source, folder, root
        self._metadata = read_metadata(folder)
        self._entries = self._metadata.state_dict_metadata
        self.outline = self._outline_from_metadata() if outline is None else outline

    def read(self, destination: Destination | None = None) -> Any:
        wanted: dict[str, torch.Tensor] = {}

        def place(address: Address, saved: torch.Tensor) -> torch.Tensor:
            key = key_of(self._root, address)
            if not hasattr(self._entries.get(key), "size"):
                if not saved.is_meta:  # It came with a pickled value.
                    return saved
                raise CheckpointError(f"{self._folder} has no tensor {key}. Load another checkpoint.")
            target = destination(address, saved) if destination else None
            # Not the outline's shape: each node writes its own, and extra state may differ in length between ranks.
            target = torch.empty(self._entries[key].size, dtype=saved.dtype, device="cpu") if target is None else target
            if not is_elsewhere(target):
                wanted[key] = target.detach()
            return target

        state = map_tensors(place, self.outline)
        self.fill(wanted)
        return state

    @torch.no_grad()
    def fill(self, targets: dict[str, Any]) -> None:
        read_into(targets, self._folder, self._metadata)

    def _outline_from_metadata(self) -> Any:
        flat: dict[str, Any] = {key: None for key, entry in self._entries.items() if not hasattr(entry, "size")}
        self.fill(flat)
        for key, entry in self._entries.items():
            if key not in flat:
                flat[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        paths = self._metadata.planner_data or {}
        nested = unflatten({key: flat[key] for key in self._entries}, {key: paths.get(key, (key,)) for key in flat})
        return nested if self._root is None else nested.get(self._root, {})


def read_metadata(folder: Path) -> Any:
    """The `.metadata` of a folder in torch's format. torch itself would run any code that is pickled in it."""
    metadata = _MetadataUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
    for entry in metadata.storage_data.values():
        if not stays_inside(entry.relative_path):
            raise CheckpointError(f"{folder}/.metadata names {entry.relative_path}, which lies outside the checkpoint.")
    return metadata


def _plain(part: Any) -> Any:
    """Local shards may be wrappers, such as those of float8 training."""
    if type(part) is torch.Tensor or not isinstance(part, torch.Tensor):
        return part
    return torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in METADATA_TYPES.get(module, ()):
            raise CheckpointError(f"A .metadata file refers to {module}.{name}. torch never writes that: distrust it.")
        return super().find_class(module, name)
