"""Saving a single object, or a model's weights in the layout that `from_pretrained` loads."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save as safetensors_bytes

from paceline._internal.checkpoint import serialization
from paceline._internal.checkpoint.errors import CheckpointError, CheckpointWriteError
from paceline._internal.checkpoint.storage import durable_io
from paceline._internal.checkpoint.storage.base import Folder
from paceline._internal.checkpoint.storage.fsspec_store import folder_at
from paceline._internal.checkpoint.storage.local import LocalFolder
from paceline._internal.checkpoint.storage.temp_dirs import Scratch, clear_abandoned, new_id
from paceline._internal.core.full_disk import full_disk_explained
from paceline._internal.runtime import process, xla

_SAFE_FILE = re.compile(r"model(-\d{5}-of-\d{5}(\.[0-9a-f]{16})?)?\.safetensors(\.index\.json)?")
_PICKLED_FILE = re.compile(r"pytorch_model(-\d{5}-of-\d{5}(\.[0-9a-f]{16})?)?\.bin(\.index\.json)?")
_INTERIM_INDEX = "interim.json"


def save(obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False) -> None:
    """Like `torch.save`, on the main process only. A crash leaves an earlier file of that name as it was.

    Args:
        obj: What to save.
        f: A path, a URL or an open binary file.
        save_on_each_node: Write on the first rank of every node.
        safe_serialization: Write a dict of tensors as safetensors. Tied tensors are written under each name.
    """
    obj = xla.on_host(obj)
    if safe_serialization:
        serialization.require_fit_for_safetensors(obj)
    if is_writer(save_on_each_node):
        with full_disk_explained(getattr(f, "name", "the file") if hasattr(f, "write") else f, CheckpointWriteError):
            _save(obj, f, safe_serialization)


def _save(obj: Any, f: Any, safe_serialization: bool) -> None:
    if hasattr(f, "write"):
        if safe_serialization:
            f.write(safetensors_bytes(serialization.separate_tensors(obj), metadata={"format": "pt"}))
        else:
            torch.save(obj, f)
        return
    write = serialization.save_safetensors if safe_serialization else serialization.save_pickled
    place = folder_at(f)
    if isinstance(place, LocalFolder):
        with durable_io.replacing(place.path) as partial:
            write(obj, partial)
        return
    parent = folder_at(str(place).rpartition("/")[0])
    with Scratch.temporary(new_id()).held(private=True) as staged:
        write(obj, staged / place.name)
        parent.put(staged / place.name, place.name)


def load(f: Any, map_location: Any = None, **kwargs: Any) -> Any:
    """Like `torch.load`, but NumPy's arrays load too. Pickled code runs only with `weights_only=False`.

    Args:
        f: A path or an open binary file.
        map_location: Where to put the tensors, as in `torch.load`.
        **kwargs: Other arguments of `torch.load`.
    """
    return serialization.load_pickled(f, map_location, **kwargs)


def is_writer(on_each_node: bool) -> bool:
    own = process.rank_info()
    return (own.local_rank if on_each_node else own.rank) == 0


def save_weights(
    state: Mapping[str, Any], place: str | os.PathLike[str], shard_bytes: int, safe: bool, expendable: Iterable[str]
) -> None:
    """Replace a folder's weights of this format. After a crash, it holds either the old model or the new one.

    Args:
        expendable: Names that give way to another name of the same tensor.
    """
    if safe:
        serialization.require_fit_for_safetensors(state)
        state = serialization.without_aliases(state, expendable)
    folder = folder_at(place)
    is_local = isinstance(folder, LocalFolder)
    scratch = Scratch.within(folder.path, new_id()) if isinstance(folder, LocalFolder) else Scratch.temporary(new_id())
    if isinstance(folder, LocalFolder) and folder.path.is_file():
        raise NotADirectoryError(f"{folder} is a file, but save_model writes a folder. Choose another name.")
    clear_abandoned(scratch.root.parent)
    with full_disk_explained(folder, CheckpointWriteError), scratch.held(private=not is_local) as staged:
        files = _write_shards(state, staged, shard_bytes, safe)
        present, own = folder.entries(), _SAFE_FILE if safe else _PICKLED_FILE
        old = list(filter(own.fullmatch, present))
        spoiled = _spoiled_checkpoint_files(folder, old, staged)
        _replace(folder, staged, files, old)
    if spoiled:
        process.warn(
            f"save_model has replaced {spoiled[0]} of the checkpoint in {folder}, so that checkpoint no longer loads. "
            "Call save_state again, and give save_model a folder of its own.",
            True,
        )
    if not safe and any(map(_SAFE_FILE.fullmatch, present)):
        process.warn(
            f"{folder} also holds weights as safetensors, and from_pretrained prefers those to the ones just saved. "
            "If they are out of date, delete them.",
            True,
        )


def _replace(folder: Folder, staged: Path, files: list[str], old: list[str]) -> None:
    """Readers take the unsharded file, or else the index. So one rename or deletion changes the model that they find.

    New shards cannot replace those that the old index names. They arrive under interim names, with an index of their
    own, and get their usual names once the old shards are out of use.
    """
    *shards, entry = files
    id, interim = new_id(), {}
    if not set(shards).isdisjoint(old):
        interim = {name: str(Path(name).with_suffix(f".{id}{Path(name).suffix}")) for name in shards}
        index = json.loads((staged / entry).read_bytes())
        index["weight_map"] = {key: interim[name] for key, name in index["weight_map"].items()}
        (staged / _INTERIM_INDEX).write_text(json.dumps(index, indent=2) + "\n")
        durable_io.sync(staged / _INTERIM_INDEX)
        for name, other in interim.items():
            os.rename(staged / name, staged / other)
    arriving = list(interim.values()) if interim else files
    for name in arriving:
        folder.take(staged, name, id)
    for name in arriving:
        folder.publish(staged, name, id)
    if interim:
        folder.put(staged / _INTERIM_INDEX, entry)
    # An index goes before the shards that it needs.
    for name in sorted(set(old) - {entry, *arriving}, key=lambda name: "-of-" in name):
        folder.delete(name)
    if interim:
        for name, other in interim.items():
            folder.duplicate(other, name)
        durable_io.sync(staged / entry)
        folder.put(staged / entry, entry)
        for other in interim.values():
            folder.delete(other)


def _spoiled_checkpoint_files(folder: Folder, old: list[str], staged: Path) -> list[str]:
    """Those of the `old` files that belong to a checkpoint, and that the staged ones do not equal."""
    with suppress(CheckpointError):
        if (manifest := folder.manifest()) is not None:
            return [name for name in old if name in manifest.paths() and manifest.files[name].fault_of(staged / name)]
    return []


def _write_shards(state: Mapping[str, Any], folder: Path, shard_bytes: int, safe: bool) -> list[str]:
    """Returns the files' names, with the index last."""
    stem, extension = ("model", ".safetensors") if safe else ("pytorch_model", ".bin")
    write = serialization.save_safetensors if safe else serialization.save_pickled
    shards, total = _shard(state, shard_bytes)
    if len(shards) == 1:
        write(shards[0], folder / f"{stem}{extension}")
        return [f"{stem}{extension}"]
    files = [f"{stem}-{number:05}-of-{len(shards):05}{extension}" for number in range(1, len(shards) + 1)]
    for file, shard in zip(files, shards, strict=True):
        write(shard, folder / file)
    weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    index = folder / f"{stem}{extension}.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2) + "\n")
    return [*files, index.name]


def _shard(state: Mapping[str, Any], shard_bytes: int) -> tuple[list[dict[str, Any]], int]:
    """Shards in the state's order, and their joint size. A tensor's further names go where its first went."""
    shards: list[dict[str, Any]] = [{}]
    homes: dict[Any, dict[str, Any]] = {}
    filled = total = 0
    for name, value in state.items():
        key = serialization.identity(value)
        if key not in homes:
            size = value.numel() * value.element_size() if isinstance(value, torch.Tensor) else 0
            if shards[-1] and filled + size > shard_bytes:
                shards.append({})
                filled = 0
            homes[key], filled, total = shards[-1], filled + size, total + size
        homes[key][name] = value
    return shards, total
