"""A checkpoint's files from lists of objects, for code that has its own `save_state`.

Each file is replaced whole, but the folder is not, and it gets no manifest.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from paceline._internal.checkpoint import export, names, rank_state, serialization
from paceline._internal.checkpoint.storage import durable_io
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.runtime import process

PathLike = str | os.PathLike[str]
_LOADERS = "paceline_loaders"


def clean_state_dict_for_safetensors(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict that has each tied tensor once, and whose tensors are contiguous and share no memory.

    Args:
        state_dict: A model's state dict.
    """
    kept = serialization.without_aliases(state_dict)
    tensors = {name: value for name, value in kept.items() if serialization.is_plain_tensor(value)}
    return kept | serialization.separate_tensors(tensors)


def save_accelerator_state(
    output_dir: PathLike,
    model_states: Sequence[Mapping[str, Any]],
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
    dataloaders: Sequence[Any],
    process_index: int,
    step: int,
    scaler: torch.amp.GradScaler | None = None,
    save_on_each_node: bool = False,
    safe_serialization: bool = True,
) -> Path:
    """Write state that is not sharded into a folder, and return the folder. Every rank must call this.

    Args:
        output_dir: The folder.
        model_states: The models' state dicts.
        optimizers: The optimizers.
        schedulers: The learning-rate schedulers.
        dataloaders: The loaders. Those that are prepared, or have a `state_dict`, are saved.
        process_index: This rank, which names the file of its random generators.
        step: The count of batches that gradient accumulation keeps.
        scaler: The `GradScaler`, if there is one.
        save_on_each_node: Write on the first rank of every node.
        safe_serialization: Write the models as safetensors.
    """
    folder = Path(output_dir)
    model_file = names.safe_model if safe_serialization else names.pickled_model
    files: dict[str, Any] = {model_file(index): state for index, state in enumerate(model_states)}
    files |= {file: each.state_dict() for file, each in _by_file(optimizers, schedulers, scaler).items()}
    if any(map(is_dtensor, tensors_in(files))):
        raise UnsupportedError("This state is sharded, and one file would hold one shard. Use accelerator.save_state.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, state in files.items():
        is_safe = file.endswith(".safetensors")
        export.save(
            serialization.without_aliases(state) if is_safe else state, folder / file, save_on_each_node, is_safe
        )
    for index in range(len(model_states)) if export.is_writer(save_on_each_node) and not safe_serialization else ():
        (folder / names.safe_model(index)).unlink(missing_ok=True)  # Loading would prefer an earlier save's.
    own = {"step": step, **rank_state.capture_generators(process.current().device)}
    own[_LOADERS] = [each.state_dict() if hasattr(each, "state_dict") else None for each in dataloaders]
    with durable_io.replacing(folder / names.rank_state_file(process_index)) as partial:
        serialization.save_pickled(own, partial)
    return folder


def load_accelerator_state(
    input_dir: PathLike,
    models: Sequence[torch.nn.Module],
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
    dataloaders: Sequence[Any],
    process_index: int,
    scaler: torch.amp.GradScaler | None = None,
    map_location: str | None = None,
    load_kwargs: Mapping[str, Any] | None = None,
    **load_model_func_kwargs: Any,
) -> dict[str, Any]:
    """Load what `save_accelerator_state` wrote, and return a dict with the saved `step`.

    Args:
        input_dir: The folder.
        models: The models.
        optimizers: The optimizers.
        schedulers: The learning-rate schedulers.
        dataloaders: The loaders. A prepared one gets its order back, and with `use_stateful_dataloader` its position.
        process_index: This rank, which names the file of its random generators.
        scaler: The `GradScaler`, if there is one.
        map_location: Where the files are read to: `"cpu"`, the default, or `"on_device"`.
        load_kwargs: Arguments of `torch.load`.
        **load_model_func_kwargs: Arguments of the models' `load_state_dict`.
    """
    if map_location not in (None, "cpu", "on_device"):
        raise SettingError(f"map_location is {map_location!r}, but it must be 'cpu' or 'on_device'.")
    folder, device, options = Path(input_dir), process.current().device, load_kwargs or {}
    target = device if map_location == "on_device" else "cpu"
    for index, model in enumerate(models):
        if (folder / names.safe_model(index)).exists():
            state = _with_aliases(load_file(folder / names.safe_model(index), str(target)), model.state_dict())
        else:
            state = export.load(folder / names.pickled_model(index), target, **options)
        model.load_state_dict(state, **load_model_func_kwargs)
    for file, each in _by_file(optimizers, schedulers, scaler).items():
        each.load_state_dict(export.load(folder / file, target, **options))
    file = names.rank_state_file(process_index)
    if not (folder / file).exists():
        process.warn(f"{folder} has no {file}, so this rank's generators and loaders are not restored.", True)
        return {}
    own = export.load(folder / file, "cpu", **options)
    for loader, saved in itertools.zip_longest(dataloaders, own.get(_LOADERS, [])[: len(dataloaders)]):
        _restore_loader(loader, saved)
    rank_state.restore_generators(own, device)
    return {"step": own["step"]} if "step" in own else {}


def save_custom_state(obj: Any, path: PathLike, index: int = 0, save_on_each_node: bool = False) -> None:
    """Write an object's `state_dict()` to `custom_checkpoint_{index}.pkl`.

    Args:
        obj: The object.
        path: The folder.
        index: The object's number.
        save_on_each_node: Write on the first rank of every node.
    """
    export.save(obj.state_dict(), Path(path) / names.custom(index), save_on_each_node)


def load_custom_state(obj: Any, path: PathLike, index: int = 0) -> None:
    """Load what `save_custom_state` wrote. The file may run code, so it must be one that you trust.

    Args:
        obj: An object with `load_state_dict`.
        path: The folder.
        index: The object's number.
    """
    obj.load_state_dict(export.load(Path(path) / names.custom(index), "cpu", weights_only=False))


def _by_file(optimizers: Sequence[Any], schedulers: Sequence[Any], scaler: Any) -> dict[str, Any]:
    objects = {names.optimizer(index): each for index, each in enumerate(optimizers)}
    objects |= {names.scheduler(index): each for index, each in enumerate(schedulers)}
    return objects if scaler is None else objects | {names.SCALER: scaler}


def _with_aliases(saved: dict[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """safetensors holds a tied tensor under one of its names."""
    found = {serialization.identity(live[name]): value for name, value in saved.items() if name in live}
    return {name: found[key] for name, each in live.items() if (key := serialization.identity(each)) in found} | saved


def _restore_loader(loader: Any, saved: Any) -> None:
    is_prepared = isinstance(loader, PreparedLoader)
    is_stateful = loader.use_stateful_dataloader if is_prepared else hasattr(loader, "load_state_dict")
    if saved is not None:
        loader.load_state_dict(saved, **({"position": is_stateful} if is_prepared else {}))
    elif is_stateful:
        process.warn("These files hold no position that this function can read, so a loader starts from the beginning.")
