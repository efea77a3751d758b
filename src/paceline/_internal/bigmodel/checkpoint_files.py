"""Finding the files of a checkpoint, and the file of each tensor."""

from __future__ import annotations

import errno
import json
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import Tensor

from paceline._internal.bigmodel.device_map.validate import DeviceMap, lookup
from paceline._internal.bigmodel.devices import as_device, is_host
from paceline._internal.bigmodel.errors import WeightsError, listing
from paceline._internal.bigmodel.mmap_tensors import PathLike, is_mapped, read_weights
from paceline._internal.runtime.transfers import copy_to, wait_for_uploads

# What a folder is searched for, in this order.
_PATTERNS = ("model.safetensors", "*.safetensors.index.json", "pytorch_model.bin", "*.index.json")


class Checkpoint(Mapping[str, Any]):
    """The tensors of one file, or of the shards that an index names. Opening it checks every file.

    Attributes:
        files: The file of each tensor.
        outlines: Something with each tensor's shape and dtype, which costs no reading.
    """

    def __init__(self, location: PathLike) -> None:
        self.path = _entry_point(Path(location))
        self.outlines: dict[str, Any] = {}
        self.files: dict[str, Path] = {}
        self._unmappable: set[Path] = set()
        self._in_memory: tuple[Path | None, dict[str, Any]] = None, {}
        is_index = self.path.suffix == ".json"
        for file, names in _read_index(self.path).items() if is_index else [(self.path, None)]:
            self._open(file, names)

    def _open(self, file: Path, names: list[str] | None) -> None:
        self._in_memory = None, {}
        state = read_weights(file)
        absent = [name for name in names or () if name not in state]
        if absent:
            raise WeightsError(
                f"{file} lacks {listing(absent)}, although {self.path.name} says so. Download both again."
            )
        if any(isinstance(value, Tensor) and not is_mapped(value) for value in state.values()):
            # One shard at a time is in RAM, so this one may have to be read again.
            self._unmappable.add(file)
            self._in_memory = file, state
            state = {name: value.to("meta") if isinstance(value, Tensor) else value for name, value in state.items()}
        for name, value in state.items():
            if name not in self.files or name in (names or ()):
                self.outlines[name], self.files[name] = value, file

    def __getitem__(self, name: str) -> Any:
        file = self.files[name]
        if file not in self._unmappable:
            return self.outlines[name]
        if self._in_memory[0] != file:
            self._in_memory = None, {}
            self._in_memory = file, read_weights(file)
        return self._in_memory[1][name]

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def load_state_dict(checkpoint_file: PathLike, device_map: DeviceMap | None = None) -> dict[str, Any]:
    """Read a safetensors or torch file. Tensors that `device_map` puts on an accelerator go straight there.

    Args:
        checkpoint_file: The file's path.
        device_map: Says where each tensor goes. Default: all stay on the CPU.
    """
    state = read_weights(checkpoint_file)
    copies: dict[Any, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            device = lookup(device_map or {}, name)
            target = as_device("cpu" if device is None or is_host(device) else device)
            key = (value.data_ptr(), value.shape, value.stride(), value.dtype, target) if is_mapped(value) else name
            if key not in copies:  # Copied, so that the caller may overwrite the file.
                copies[key] = (
                    copy_to(value.detach(), target, value.dtype) if is_mapped(value) else value.detach().to(target)
                )
            state[name] = copies[key]
    wait_for_uploads()
    return state


def _entry_point(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise _NoCheckpoint(errno.ENOENT, "No checkpoint is here. Pass a local file, index or folder", str(path))
    for pattern in (*_PATTERNS, "*.safetensors"):
        found = sorted(path.glob(pattern))
        if len(found) > 1:
            raise WeightsError(f"{path} has several checkpoints: {listing(each.name for each in found)}. Pass one.")
        if found:
            return found[0]
    raise WeightsError(f"{path} has no .index.json, .safetensors or pytorch_model.bin file. Pass the weights' file.")


class _NoCheckpoint(FileNotFoundError, WeightsError):
    """Scripts catch this as either kind."""


def _read_index(path: Path) -> dict[Path, list[str]]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise WeightsError(f"{path} is not valid JSON ({error}). Download or save it again.") from None
    shard_names = index.get("weight_map", index) if isinstance(index, dict) else None
    if not shard_names or not isinstance(shard_names, dict) or not all(type(v) is str for v in shard_names.values()):
        raise WeightsError(f"{path} has no weight_map from tensor names to files. Pass a sharded checkpoint's index.")
    shards: dict[str, list[str]] = {}
    for name, shard in shard_names.items():
        shards.setdefault(shard, []).append(name)
    for shard, names in shards.items():
        # Judged by its text, with either kind of slash: the hub's cache keeps its files behind symbolic links.
        written = PureWindowsPath(shard)
        if written.anchor or ".." in written.parts:
            raise WeightsError(
                f"{path} names the file {shard!r} for {names[0]}, which is outside its folder. "
                "Move the file beside the index, and name it without a path."
            )
        if not (path.parent / shard).is_file():
            raise WeightsError(
                f"{path.parent / shard}, which holds {listing(names, 3)}, is missing. Download it again."
            )
    return {path.parent / shard: names for shard, names in shards.items()}
