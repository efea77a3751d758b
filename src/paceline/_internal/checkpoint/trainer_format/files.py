"""The files that Trainer keeps of a sharded model and its optimizer. Each loads on any layout."""

from __future__ import annotations

import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_saver import save as save_distributed

from paceline._internal.checkpoint.dcp import read_metadata
from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.storage.durable_io import sync
from paceline._internal.core.errors import PacelineError, SettingError
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.fsdp import state_dict
from paceline._internal.strategies.fsdp.param_init import laid_out_like, local_part
from paceline._internal.strategies.unwrap import extract_model_from_parallel, is_peft_model, without_compile_prefix

T = TypeVar("T")
Key = tuple[Any, ...]


class Store:
    """One object's place in a folder: a whole file, a folder of torch's distributed format, or a file per process.

    Its content is flat, keyed by paths such as `("state", "lm_head.weight", "exp_avg")`.
    """

    def __init__(self, directory: str | os.PathLike[str], stem: str, index: int, top: str) -> None:
        self.file = Path(directory) / (f"{stem}_{index}.bin" if index else f"{stem}.bin")
        self.folder = Path(directory) / f"{stem}_{index}"
        self._top, self._world = top, process.current().world
        self._part = self.folder / f"{top}_rank{self._world.rank}.bin"

    def save(self, flat: Mapping[Key, Any], is_whole: bool, use_dcp: bool) -> None:
        """Writes aside, so that a failure leaves an earlier save as it was."""
        world, target = self._world, self.file if is_whole else self.folder
        staged = target.with_name(f"unfinished-{self._top[0]}.tmp")  # Trainer looks for the real names inside others.

        def begin() -> None:
            _remove(staged)
            (staged.parent if is_whole else staged).mkdir(exist_ok=True, parents=True)

        def commit() -> None:
            sync(staged)
            earlier = staged.with_name(f"replaced-{self._top[0]}.tmp")
            if not is_whole and target.exists():  # A folder cannot be replaced in one step.
                _remove(earlier)
                target.replace(earlier)
            try:
                staged.replace(target)
            except OSError:
                if not is_whole and earlier.exists():
                    earlier.replace(target)
                raise
            sync(target.parent)
            _remove(earlier)
            _remove(self.folder if is_whole else self.file)

        on_main(world, begin)
        if is_whole:
            whole = state_dict.gather_state(flat, world)  # type: ignore[arg-type]
            on_main(world, lambda: torch.save(nested(whole), staged))  # type: ignore[arg-type]
        elif use_dcp:
            tensors = {key: each.detach() if isinstance(each, torch.Tensor) else each for key, each in flat.items()}
            with _quiet():
                save_distributed({self._top: nested(tensors)}, checkpoint_id=staged, **_channel(world))
        else:
            parts = {key: local_part(each).clone() if torch.is_tensor(each) else each for key, each in flat.items()}
            shapes = {key: getattr(each, "shape", None) for key, each in flat.items()}
            _on_all(world, lambda: torch.save((_layout(flat, world), shapes, parts), staged / self._part.name))
            _on_all(world, lambda: sync(staged / self._part.name))
        on_main(world, commit)

    def open(self) -> tuple[dict[Key, torch.Size | None], Callable[[Mapping[Key, Any]], dict[Key, Any]]]:
        """The whole shapes, and a function that reads the given keys, each laid out like its tensor or whole."""
        world = self._world
        if world.broadcast_object(self.file.is_file()):
            content = on_main(world, lambda: torch.load(self.file, "cpu", weights_only=True, mmap=True), self.file)
            incoming = state_dict.Incoming(_flat(content or {}), world)
            return incoming.shapes(), lambda likes: {
                key: incoming.receive(key) if like is None else _fill(like, incoming.receive(key))
                for key, like in likes.items()
            }
        if (self.folder / ".metadata").is_file():
            return self._open_distributed()
        if not self.folder.is_dir():
            raise SettingError(f"There is neither {self.file} nor {self.folder}. Pass the folder that was saved to.")
        layout, shapes, parts = _on_all(world, lambda: torch.load(self._part, "cpu", weights_only=True), self._part)

        def read(likes: Mapping[Key, Any]) -> dict[Key, Any]:
            if world.any(
                any(layout[key] != text for key, text in _layout(likes, world).items() if likes[key] is not None)
            ):
                raise SettingError(f"{self.folder} was saved with use_dcp=False, so it needs the layout that saved it.")
            for key, like in likes.items():
                if like is not None:
                    local_part(like).detach().copy_(parts[key])
            return {key: parts[key] if like is None else like for key, like in likes.items()}

        return shapes, read

    def _open_distributed(self) -> tuple[dict[Key, torch.Size | None], Callable[[Mapping[Key, Any]], dict[Key, Any]]]:
        entries = read_entries(self.folder)
        names = {path[1:]: name for name, (path, _) in entries.items()}

        def read(likes: Mapping[Key, Any]) -> dict[Key, Any]:
            targets = {
                names[key]: blank(entries[names[key]][1]) if like is None else like.detach()
                for key, like in likes.items()
            }
            load_entries(targets, self.folder, self._world)
            return {key: targets[names[key]] for key in likes}

        return {key: getattr(entries[name][1], "size", None) for key, name in names.items()}, read


def read_entries(folder: Path) -> dict[str, tuple[Key, Any]]:
    """For each name in a folder of torch's distributed format: its path in the saved dict, and its description."""
    metadata = read_metadata(folder)
    paths = metadata.planner_data or {}
    return {name: (tuple(paths.get(name, (name,))), entry) for name, entry in metadata.state_dict_metadata.items()}


def blank(entry: Any) -> torch.Tensor | None:
    return torch.empty(entry.size, dtype=entry.properties.dtype) if hasattr(entry, "size") else None


def load_entries(targets: dict[str, Any], folder: Path, world: Group) -> None:
    """Fill `targets`. torch's own loader would run any code that is pickled in the folder."""

    class Planner(DefaultLoadPlanner):
        def load_bytes(self, read_item: Any, value: Any) -> None:
            targets[read_item.dest_index.fqn] = torch.load(value, weights_only=True)

    def load() -> None:
        metadata, reader, planner = read_metadata(folder), FileSystemReader(folder), Planner(False)
        planner.set_up_planner(targets, metadata)
        reader.set_up_storage_reader(metadata, is_coordinator=False)
        reader.read_data(planner.create_local_plan(), planner).wait()

    _on_all(world, load, folder)


def model_content(model: nn.Module, adapter_only: bool) -> dict[Key, Any]:
    tensors = state_dict.sharded_state(model)
    if adapter_only and is_peft_model(model):
        bare = extract_model_from_parallel(model, keep_torch_compile=False)
        adapter = sys.modules["peft"].get_peft_model_state_dict(
            bare, tensors, bare.active_adapter, save_embedding_layers=False
        )
        # Embeddings that were trained beside the adapter are needed to resume too.
        named = {id(each) for each in adapter.values()}
        tensors = adapter | {
            name: each
            for name, each in tensors.items()
            if getattr(each, "requires_grad", False) and id(each) not in named
        }
    return {(name,): each for name, each in tensors.items()}


def load_model(store: Store, model: nn.Module, adapter_only: bool) -> state_dict.LoadResult:
    state_dict.materialise(model, process.current().device)
    shapes, read = store.open()
    targets = {name: each for (name,), each in model_content(model, False).items()}
    if any(key[0] not in targets for key in shapes) or len(shapes) < len(targets):
        targets = {name: each for (name,), each in model_content(model, adapter_only).items()}
    result = state_dict.compare(targets, {key[0]: shape for key, shape in shapes.items()}, strict=True)
    loaded = read({key: targets[key[0]] if torch.is_tensor(targets[key[0]]) else None for key in shapes})
    state_dict.load_extra_state(model, nested(loaded))
    return result


def _parameter_names(optimizer: Any, model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    names: dict[Any, str] = {}
    state_dict.reshard(model)
    # Not the state dict, whose hooks may stand other tensors in for the parameters.
    for name, tensor in without_compile_prefix(dict(extract_model_from_parallel(model).named_parameters())).items():
        names.setdefault(id(tensor), name)
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if any(id(each) not in names for each in parameters):
        raise SettingError("The optimizer has weights that are not in this model. Pass the model that it trains.")
    return [(names[id(each)], each) for each in parameters]


def optimizer_content(optimizer: Any, model: nn.Module) -> dict[Key, Any]:
    """The optimizer's state, keyed by its weights' names."""
    names, content = [name for name, _ in _parameter_names(optimizer, model)], optimizer.state_dict()
    flat: dict[Key, Any] = {
        ("state", names[index], field): value
        for index, each in content["state"].items()
        for field, value in each.items()
    }
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in content["param_groups"]]
    return flat | {
        ("param_groups", at, field): value for at, each in enumerate(groups) for field, value in each.items()
    }


def load_optimizer(store: Store, optimizer: AcceleratedOptimizer, model: nn.Module) -> None:
    parameters = dict(_parameter_names(optimizer, model))
    shapes, read = store.open()
    likes: dict[Key, Any] = dict.fromkeys(shapes)
    for key, shape in shapes.items():
        if key[0] == "state" and key[1] in parameters and shape == parameters[key[1]].shape and key[2] != "step":
            likes[key] = torch.empty_like(parameters[key[1]], requires_grad=False)
    content = nested(read(likes))
    saved = [group["params"] for group in content["param_groups"]]
    indices = {name: index for index, name in enumerate(parameters)}
    if [name for group in saved for name in group] != list(parameters):
        raise SettingError(f"The optimizer saved in {store.folder.parent} has other weights. Build the same one.")
    groups = [{**each, "params": [indices[name] for name in each["params"]]} for each in content["param_groups"]]
    states = {indices[name]: each for name, each in content.get("state", {}).items()}
    optimizer.load_state_dict({"state": states, "param_groups": groups})


def _flat(content: Mapping[str, Any]) -> dict[Key, Any]:
    if "param_groups" not in content:
        return {(name,): value for name, value in content.items()}
    parts = (("state", content["state"].items()), ("param_groups", enumerate(content["param_groups"])))
    return {(top, at, field): value for top, part in parts for at, each in part for field, value in each.items()}


def nested(flat: Mapping[Key, Any]) -> dict[str, Any]:
    content: dict[Any, Any] = {}
    for (*path, last), value in flat.items():
        node = content
        for part in path:
            node = node.setdefault(part, {})
        node[last] = value
    if "param_groups" in content:
        groups = [content["param_groups"][at] for at in range(len(content["param_groups"]))]
        content = {"state": content.get("state", {}), "param_groups": groups}
    return content


def _fill(target: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    local_part(target).detach().copy_(local_part(laid_out_like(whole, target)))
    return target


def _layout(flat: Mapping[Key, Any], world: Group) -> dict[Key, str]:
    meshes = {key: getattr(each, "device_mesh", None) for key, each in flat.items()}
    return {key: f"{mesh.shape} {flat[key].placements}" if mesh else "whole" for key, mesh in meshes.items()}


def _channel(world: Group) -> dict[str, Any]:
    return {"no_dist": True} if world.size == 1 else {"process_group": world.cpu_group}


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _on_all(world: Group, action: Callable[[], T], reading: Path | None = None) -> T:
    """Raises on every process if it fails on any, so that none is left waiting."""
    result, failure = None, None
    try:
        result = action()
    except PacelineError as error:
        failure = str(error)
    except Exception as error:
        failure = f"Rank {world.rank} cannot {f'read {reading}' if reading else 'write the checkpoint'}: {error}."
    for found in filter(None, world.all_gather_object("a checkpoint's file", failure)):
        raise CheckpointError(found)
    return result  # type: ignore[return-value]


def on_main(world: Group, action: Callable[[], T], reading: Path | None = None) -> T | None:
    return _on_all(world, lambda: action() if world.rank == 0 else None, reading)
