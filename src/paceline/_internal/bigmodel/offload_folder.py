"""Offload folders: a `NAME.dat` of raw bytes for each tensor, and an `index.json` of dtypes and shapes.

An entry of the index may point into a checkpoint instead, with `safetensors_file` or `torch_file`, and `weight_name`.
"""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.devices import Device, as_device
from paceline._internal.bigmodel.errors import WeightsError
from paceline._internal.bigmodel.mmap_tensors import (
    PathLike,
    is_mapped,
    map_raw,
    map_safetensors,
    read_weights,
    require_unchanged,
    sources_of,
    spill,
    write_raw,
)
from paceline._internal.bigmodel.tensors import as_dtype, bare, set_module_tensor_to_device
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.full_disk import full_disk_explained

Index = dict[str, dict[str, Any]]
_INDEX_NAME = "index.json"


def describe(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def store(weight: Tensor, name: str, folder: PathLike) -> Tensor:
    """Write a tensor into the folder, and return it mapped from there."""
    data = bare(weight)
    if data.is_meta:
        raise WeightsError(f"{name} is on the meta device, so it has no values to offload. Load its weights first.")
    if type(data) is not Tensor:
        raise UnsupportedError(f"{name} is a {type(data).__name__}, which cannot go to disk. Place it on a device.")
    return write_raw(data, _file_of(name, folder))


def offload_weight(
    weight: Tensor, weight_name: str, offload_folder: PathLike, index: Index | None = None
) -> Index | None:
    """Write one tensor into an offload folder.

    Args:
        weight: The tensor.
        weight_name: Its name, which with `.dat` is also the file's.
        offload_folder: The offload folder.
        index: A dict that gets an entry for the tensor, and is returned.
    """
    store(weight, weight_name, offload_folder)
    if index is not None:
        index[weight_name] = describe(weight)
    return index


def load_offloaded_weight(weight_file: PathLike, weight_info: Mapping[str, Any]) -> Tensor:
    """Map a file that `offload_weight` wrote.

    Args:
        weight_file: The file's path.
        weight_info: Its entry in the index.
    """
    return map_raw(weight_file, as_dtype(weight_info["dtype"]), weight_info["shape"])


def save_offload_index(index: Index | None, offload_folder: PathLike) -> None:
    """Add entries to the folder's index.

    Args:
        index: The entries, as `offload_weight` made them.
        offload_folder: The offload folder.
    """
    if not index:
        return
    path = Path(offload_folder) / _INDEX_NAME
    text = json.dumps({**read_index(offload_folder), **index}, indent=2)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with full_disk_explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_index(folder: PathLike) -> Index:
    path = Path(folder) / _INDEX_NAME
    try:
        index = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError):
        index = None
    if not isinstance(index, dict) or not all(isinstance(entry, dict) for entry in index.values()):
        raise WeightsError(f"{path} is not the index of an offload folder. Delete it, or use another folder.")
    return index


def offload_state_dict(save_dir: PathLike, state_dict: Mapping[str, Tensor]) -> None:
    """Write tensors, and their index, into a folder.

    Args:
        save_dir: The folder. It is created if it does not exist.
        state_dict: The tensors, by name.
    """
    index: Index = {}
    Path(save_dir).mkdir(parents=True, exist_ok=True)
    for name, tensor in state_dict.items():
        offload_weight(tensor, name, save_dir, index)
    save_offload_index(index, save_dir)


def load_offloaded_weights(model: nn.Module, index: Index | None, offload_folder: PathLike) -> None:
    """Read the index's tensors into the model, on the CPU. The folder can be deleted afterwards.

    Args:
        model: The model.
        index: The index that `offload_weight` filled.
        offload_folder: The offload folder.
    """
    for name, tensor in OffloadedWeightsLoader(save_folder=offload_folder, index=index or {}).items():
        set_module_tensor_to_device(model, name, "cpu", tensor.clone())


def extract_submodules_state_dict(
    state_dict: Mapping[str, Tensor], submodule_names: Iterable[str]
) -> dict[str, Tensor]:
    """The entries that belong to the named submodules.

    Args:
        state_dict: The whole model's state dict.
        submodule_names: The full names of the submodules.
    """
    prefixes = tuple(f"{name}." if name else "" for name in submodule_names)
    return {key: value for key, value in state_dict.items() if f"{key}.".startswith(prefixes)}


class OffloadedWeightsLoader(Mapping[str, Tensor]):
    """Tensors by name, from a state dict or else mapped from the files that an index names.

    Args:
        state_dict: Tensors that are in memory. They take precedence over those in files.
        save_folder: The offload folder.
        index: Says in which file each tensor is. Default: the index in `save_folder`.
        device: Where tensors from files are put. Default: they stay mapped.
    """

    def __init__(
        self,
        state_dict: Mapping[str, Tensor] | None = None,
        save_folder: PathLike | None = None,
        index: Index | None = None,
        device: Device | None = None,
    ) -> None:
        if state_dict is None and save_folder is None and index is None:
            raise SettingError(
                "OffloadedWeightsLoader has nothing to load from. Pass state_dict, save_folder or index."
            )
        if index is None:
            index = {} if save_folder is None else read_index(save_folder)
        self.state_dict = {} if state_dict is None else state_dict
        self.save_folder, self.index, self.device = save_folder, index, device
        self.dtypes: dict[str, torch.dtype] = {}  # Of tensors that are handed out in another dtype than they have.
        self._files: dict[str, dict[str, Tensor]] = {}
        self._mapped: dict[str, Tensor] = {}

    def stored(self, key: str) -> Tensor:
        """The tensor as it lies, neither converted nor moved.

        Args:
            key: The tensor's name.
        """
        if key in self.state_dict:
            return self.state_dict[key]
        if key not in self._mapped:
            self._mapped[key] = self._map(key, self.index[key])
        return self._mapped[key]

    def __getitem__(self, key: str) -> Tensor:
        tensor = self.stored(key)
        require_unchanged(sources_of([tensor]))
        if key in self.dtypes:
            tensor = tensor.to(self.dtypes[key])
        return tensor if self.device is None or key in self.state_dict else tensor.to(as_device(self.device))

    def __contains__(self, key: object) -> bool:
        return key in self.state_dict or key in self.index

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.state_dict, *self.index]))

    def __len__(self) -> int:
        return len({*self.state_dict, *self.index})

    def origin(self, key: str) -> str:
        """Where a tensor comes from, for messages.

        Args:
            key: The tensor's name.
        """
        if key in self.state_dict:
            return "state_dict"
        return str(_checkpoint_of(self.index[key]) or _file_of(key, self.save_folder))

    def _map(self, key: str, entry: dict[str, Any]) -> Tensor:
        file = _checkpoint_of(entry)
        name = entry.get("weight_name", key)
        if file is None:
            return load_offloaded_weight(_file_of(name, self.save_folder), entry)
        if file not in self._files:
            self._files[file] = map_safetensors(file) if "safetensors_file" in entry else read_weights(file)
        if name not in self._files[file]:
            raise WeightsError(f"The offload index expects {name} in {file}, which lacks it. Load the model again.")
        if "dtype" in entry:
            self.dtypes[key] = as_dtype(entry["dtype"])
        return self._files[file][name]


class PrefixedDataset(Mapping[str, Tensor]):
    """The entries of `dataset` that start with `prefix`, under the rest of their names.

    Args:
        dataset: Tensors by name.
        prefix: The start of the names, with its dot, such as `encoder.`.
    """

    def __init__(self, dataset: Mapping[str, Tensor], prefix: str) -> None:
        self.dataset, self.prefix = dataset, prefix

    def __getitem__(self, key: str) -> Tensor:
        return self.dataset[self.prefix + key]

    def __contains__(self, key: object) -> bool:
        return f"{self.prefix}{key}" in self.dataset

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self.dataset if key.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __deepcopy__(self, memo: dict[int, Any]) -> PrefixedDataset:
        """A copy of one module takes only its own weights along, and those on disk stay on disk."""
        copied = PrefixedDataset(OffloadedWeightsLoader({}), self.prefix)
        if not isinstance(self.dataset, OffloadedWeightsLoader):
            copied.dataset = copy.deepcopy(self.dataset, memo)
            return copied
        tensors = {self.prefix + key: self.dataset.stored(self.prefix + key) for key in self}
        for tensor in tensors.values():
            if id(tensor) not in memo and is_mapped(tensor):
                memo[id(tensor)] = spill(tensor)
        copied.dataset = OffloadedWeightsLoader({key: copy.deepcopy(each, memo) for key, each in tensors.items()})
        copied.dataset.dtypes = dict(self.dataset.dtypes)
        return copied


def stored_in(weights: Mapping[str, Tensor], key: str) -> Tensor:
    """`weights[key]`, without a conversion where one can be avoided."""
    if type(weights) is PrefixedDataset:
        return stored_in(weights.dataset, weights.prefix + key)
    return weights.stored(key) if type(weights) is OffloadedWeightsLoader else weights[key]


def hand_out_as(weights: Mapping[str, Tensor], key: str, dtype: torch.dtype) -> None:
    """Have `weights[key]` convert to this dtype, if the map is one that converts."""
    if type(weights) is PrefixedDataset:
        hand_out_as(weights.dataset, weights.prefix + key, dtype)
    elif type(weights) is OffloadedWeightsLoader:
        weights.dtypes[key] = dtype


def _checkpoint_of(entry: Mapping[str, Any]) -> str | None:
    return entry.get("safetensors_file") or entry.get("torch_file")


def _file_of(name: str, folder: PathLike | None) -> Path:
    if folder is None:
        raise SettingError(f"{name} needs a file on disk, but there is no folder for it. Pass offload_folder.")
    if Path(f"{name}.dat").name != f"{name}.dat":
        raise WeightsError(f"The weight name {name!r} would lead out of {folder}. Use a name without a path in it.")
    return Path(folder) / f"{name}.dat"
