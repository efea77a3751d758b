"""Saving and loading a sharded model and its optimizer, as Trainer does. Every process must call each."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.group import Group

if TYPE_CHECKING:
    from paceline._internal.strategies.fsdp.state_dict import LoadResult

Folder = str | os.PathLike[str]
FSDP_MODEL_NAME = "pytorch_model_fsdp"


def _is_whole(fsdp_plugin: Any) -> bool:
    return "FULL_STATE_DICT" in str(fsdp_plugin.state_dict_type).upper()


def save_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: Folder,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    """Write `pytorch_model_fsdp.bin`, or the folder `pytorch_model_fsdp_0`, as the plugin's `state_dict_type` says.

    Args:
        adapter_only: Of a PEFT model, write only the adapter.
        use_dcp: False lets each process write its shards without coordination. Only the same layout can load them.
    """
    from paceline._internal.checkpoint.trainer_format import files

    store = files.Store(output_dir, FSDP_MODEL_NAME, model_index, "model")
    store.save(files.model_content(model, adapter_only), _is_whole(fsdp_plugin), use_dcp)


def load_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: Folder,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> LoadResult:
    """Load what `save_fsdp_model` wrote, in whichever form it is there. The model need not be sharded."""
    from paceline._internal.checkpoint.trainer_format import files

    return files.load_model(files.Store(input_dir, FSDP_MODEL_NAME, model_index, "model"), model, adapter_only)


def save_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    output_dir: Folder,
    optimizer_index: int = 0,
    use_dcp: bool = True,
) -> None:
    """Write `optimizer.bin`, or the folder `optimizer_0`. See `save_fsdp_model`."""
    from paceline._internal.checkpoint.trainer_format import files

    store = files.Store(output_dir, "optimizer", optimizer_index, "optimizer")
    store.save(files.optimizer_content(optimizer, model), _is_whole(fsdp_plugin), use_dcp)


def load_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    input_dir: Folder,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    """Load what `save_fsdp_optimizer` wrote, in whichever form it is there."""
    from paceline._internal.checkpoint.trainer_format import files

    files.load_optimizer(files.Store(input_dir, "optimizer", optimizer_index, "optimizer"), optimizer, model)


def merge_fsdp_weights(
    checkpoint_dir: Folder, output_path: Folder, safe_serialization: bool = True, remove_checkpoint_dir: bool = False
) -> None:
    """Join a sharded model into `model.safetensors` or `pytorch_model.bin`, in the main process's memory.

    Args:
        checkpoint_dir: A folder of shards, or the checkpoint that holds it.
        output_path: The folder to write into.
        remove_checkpoint_dir: Delete the folder of shards afterwards.
    """
    from paceline._internal.checkpoint.trainer_format import files

    shards, output = _find_shards(Path(checkpoint_dir)), Path(output_path)
    if remove_checkpoint_dir and output.resolve().is_relative_to(shards.resolve()):
        raise SettingError(f"{output} is inside {shards}, which is to be removed. Write the weights elsewhere.")

    def merge() -> None:
        entries = files.read_entries(shards)
        content = {name: files.blank(entry) for name, (_, entry) in entries.items()}
        files.load_entries(content, shards, Group())
        merged = files.nested({path: content[name] for name, (path, _) in entries.items()})
        merged = (
            next(iter(merged.values()))
            if len(merged) == 1 and isinstance(next(iter(merged.values())), dict)
            else merged
        )
        _write(merged, output / ("model.safetensors" if safe_serialization else "pytorch_model.bin"))
        if remove_checkpoint_dir:
            shutil.rmtree(shards)

    files.on_main(process.current().world, merge)


def _find_shards(folder: Path) -> Path:
    for candidate in (folder, folder / f"{FSDP_MODEL_NAME}_0"):
        if (candidate / ".metadata").is_file():
            return candidate
    raise SettingError(
        f"{folder} holds no sharded weights: there is no .metadata file in it, or in a {FSDP_MODEL_NAME}_0 inside it. "
        "Pass a folder that was saved with SHARDED_STATE_DICT."
    )


def _write(content: dict[str, Any], file: Path) -> None:
    from safetensors.torch import save_file

    is_safe = file.suffix == ".safetensors"
    if is_safe and not all(isinstance(each, torch.Tensor) for each in content.values()):
        raise SettingError("This state holds more than weights, and safetensors cannot. Use unsafe serialization.")
    file.parent.mkdir(parents=True, exist_ok=True)
    staged = file.with_name(f".{file.name}.partial")
    if is_safe:
        save_file(content, staged, {"format": "pt"})
    else:
        torch.save(content, staged)
    staged.replace(file)
