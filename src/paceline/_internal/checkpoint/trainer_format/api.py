"""Saving and loading a sharded model and its optimizer, as Trainer does. Every rank must call each function."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from paceline._internal.checkpoint import dcp, export, matching
from paceline._internal.checkpoint.trainer_format.files import TrainerFiles, on_all, on_main
from paceline._internal.core.errors import SettingError
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.runtime import process
from paceline._internal.strategies.state.access import StateAccess, parameters_of
from paceline._internal.strategies.state.model_tensors import (
    bare,
    is_extra_state,
    live_tensors,
    reshard,
    set_extra_state,
)
from paceline._internal.strategies.state.saved import SavedState
from paceline._internal.strategies.unwrap import is_peft_model, without_compile_prefix

Folder = str | os.PathLike[str]
FSDP_MODEL_NAME = "pytorch_model_fsdp"


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def save_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    output_dir: Folder,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    """Write a model's weights to `pytorch_model_fsdp.bin`, or to the folder `pytorch_model_fsdp_0`.

    Args:
        fsdp_plugin: Its `state_dict_type` chooses between the one file and the folder of shards.
        accelerator: The Accelerator that prepared the model.
        model: The prepared model.
        output_dir: The folder to write into.
        model_index: The number in the file's name, to save several models into one folder.
        adapter_only: Of a PEFT model, write only the adapter and the other trainable weights.
        use_dcp: False lets each rank write its shards without coordination. Only the same layout can load them.
    """
    files = TrainerFiles(output_dir, FSDP_MODEL_NAME, model_index, "model")
    files.save(_model_tensors(model, adapter_only), _is_whole(fsdp_plugin), use_dcp)


def load_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: nn.Module,
    input_dir: Folder,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> LoadResult:
    """Load what `save_fsdp_model` wrote, in whichever form it is there.

    Args:
        fsdp_plugin: The plugin of the run. The files themselves show their form.
        accelerator: The Accelerator that prepared the model.
        model: The model to load into. It need not be sharded, or sharded as the saved one was.
        input_dir: The folder that was saved into.
        model_index: The number that the model was saved under.
        adapter_only: The files may hold only a PEFT model's adapter.
        use_dcp: What the model was saved with. The files themselves show it.

    Returns:
        Empty lists of missing and unexpected keys, since any of either is an error.
    """
    load_weights(
        accelerator, model, TrainerFiles(input_dir, FSDP_MODEL_NAME, model_index, "model").open(), adapter_only
    )
    return LoadResult([], [])


def load_weights(accelerator: Any, model: nn.Module, saved: SavedState, adapter_only: bool) -> None:
    (_access_to_stages(accelerator) or StateAccess(process.current())).allocate(model)
    live = tensors_to_load(model, saved, adapter_only)
    sources = on_all(f"read {saved.source}", lambda: matching.check_model(live, saved))
    targets = {(source,): live[name] for name, source in sources.items() if not is_extra_state(name)}
    loaded = on_all(f"read {saved.source}", lambda: saved.read(lambda address, _: targets.get(address)))
    set_extra_state(model, without_compile_prefix(loaded))


def tensors_to_load(model: nn.Module, saved: SavedState, adapter_only: bool) -> dict[str, Any]:
    """The model's tensors that `saved` has to fill, under the names that it has for them."""
    live = live_tensors(model)
    if not adapter_only or matching.match_names(live, saved).keys() == live.keys():
        return live
    # Files may also have an adapter's weights under the model's own names.
    named = {name: live[name] for name in saved.outline if name in live and is_peft_model(model)}
    return _model_tensors(model, adapter_only) | named


def save_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: nn.Module,
    output_dir: Folder,
    optimizer_index: int = 0,
    use_dcp: bool = True,
) -> None:
    """Write an optimizer's state, by its parameters' names, to `optimizer.bin` or to the folder `optimizer_0`.

    Args:
        fsdp_plugin: Its `state_dict_type` chooses between the one file and the folder of shards.
        accelerator: The Accelerator that prepared the optimizer.
        optimizer: The prepared optimizer.
        model: The model that it trains.
        output_dir: The folder to write into.
        optimizer_index: The number in the file's name, to save several optimizers into one folder.
        use_dcp: False lets each rank write its shards without coordination. Only the same layout can load them.
    """
    names, own = _parameter_names(optimizer, model), optimizer.state_dict()
    if (stages := _access_to_stages(accelerator)) is not None:
        own = stages.get_optimizer_state(optimizer, process.current().world, [0]).state_dict
    state = {
        "state": {names[index]: each for index, each in own["state"].items()},
        "param_groups": [{**each, "params": [names[at] for at in each["params"]]} for each in own["param_groups"]],
    }
    TrainerFiles(output_dir, "optimizer", optimizer_index, "optimizer").save(state, _is_whole(fsdp_plugin), use_dcp)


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
    """Load what `save_fsdp_optimizer` wrote, in whichever form it is there, or else Trainer's `optimizer.pt`.

    Args:
        fsdp_plugin: The plugin of the run. The files themselves show their form.
        accelerator: The Accelerator that prepared the optimizer.
        optimizer: The optimizer to load into. It must hold the same parameters in the same order.
        model: The model that it trains.
        input_dir: The folder that was saved into.
        optimizer_index: The number that the optimizer was saved under.
        adapter_only: What the model was saved with. An optimizer's files are the same either way.
        use_dcp: What the optimizer was saved with. The files themselves show it.
    """
    names = _parameter_names(optimizer, model)
    unsharded = None if optimizer_index else Path(input_dir, "optimizer.pt")
    saved = TrainerFiles(input_dir, "optimizer", optimizer_index, "optimizer").open(unsharded)
    saved.outline = {"state": {}, **saved.outline}  # Flattening drops an empty dict.
    keys = [name for group in saved.outline["param_groups"] for name in group["params"]]
    if keys == list(range(len(names))):  # An unsharded Trainer has numbered them.
        matching.check_optimizer(optimizer, saved)
    elif keys != names:
        raise SettingError(f"The optimizer saved in {saved.source} has other weights. Build the same one.")
    access = _access_to_stages(accelerator) or StateAccess(process.current())
    on_all(f"load {saved.source}", lambda: access.set_optimizer_state(optimizer, saved))


def merge_fsdp_weights(
    checkpoint_dir: Folder, output_path: Folder, safe_serialization: bool = True, remove_checkpoint_dir: bool = False
) -> None:
    """Join a sharded model into `model.safetensors` or `pytorch_model.bin`, in the main process's memory.

    Args:
        checkpoint_dir: A folder of shards, or the checkpoint that holds it.
        output_path: The folder to write into.
        safe_serialization: False to write with `torch.save`.
        remove_checkpoint_dir: Delete the folder of shards afterwards.
    """
    shards, output = _find_shards(Path(checkpoint_dir)), Path(output_path)
    if remove_checkpoint_dir and output.resolve().is_relative_to(shards.resolve()):
        raise SettingError(f"{output} is inside {shards}, which is to be removed. Write the weights elsewhere.")
    state = on_main(f"read {shards}", lambda: dcp.Reader(shards, str(shards), None).read())

    def write(state: Any) -> None:
        (first, *others) = state.values()
        state = first if isinstance(first, dict) and not others else state
        if safe_serialization and not all(map(torch.is_tensor, state.values())):
            raise SettingError("This state holds more than weights, and safetensors cannot. Use unsafe serialization.")
        output.mkdir(parents=True, exist_ok=True)
        name = "model.safetensors" if safe_serialization else "pytorch_model.bin"
        export.save(state, output / name, safe_serialization=safe_serialization)
        if remove_checkpoint_dir:
            shutil.rmtree(shards)

    on_main(f"write into {output}", lambda: write(state))


def _access_to_stages(accelerator: Any) -> StateAccess | None:
    """The strategy's own, if ranks hold different layers."""
    strategy = getattr(accelerator, "_strategy", None)
    return strategy.state if strategy and strategy.stage_size < strategy.process.world.size else None


def _is_whole(fsdp_plugin: Any) -> bool:
    return "FULL_STATE_DICT" in str(fsdp_plugin.state_dict_type).upper()


def _model_tensors(model: nn.Module, adapter_only: bool) -> dict[str, Any]:
    tensors = live_tensors(model)
    if not (adapter_only and is_peft_model(model)):
        return tensors

    def select(state: dict[str, Any]) -> dict[str, Any]:
        options = {"adapter_name": bare(model).active_adapter, "save_embedding_layers": False}
        return dict(sys.modules["peft"].get_peft_model_state_dict(bare(model), state, **options))

    # Given DTensors, PEFT returns gathered copies, and nothing can be loaded into those.
    local = {name: local_tensor(each) for name, each in tensors.items()}
    adapter, own = select(dict(local)), {id(each): tensors[name] for name, each in local.items()}
    only_selects = all(id(each) in own for each in adapter.values())
    adapter = {name: own[id(each)] for name, each in adapter.items()} if only_selects else select(tensors)
    # Embeddings that were trained beside the adapter are needed to resume too.
    named = {id(each) for each in adapter.values()}
    trained = {name: each for name, each in tensors.items() if getattr(each, "requires_grad", False)}
    return adapter | {name: each for name, each in trained.items() if id(each) not in named}


def _parameter_names(optimizer: Any, model: nn.Module) -> list[str]:
    reshard(model)
    # Not the state dict, whose hooks may put other tensors in place of the parameters.
    names = {each: name for name, each in without_compile_prefix(dict(bare(model).named_parameters())).items()}
    if any(each not in names for each in parameters_of(optimizer)):
        raise SettingError("The optimizer has weights that are not in this model. Pass the model that it trains.")
    return [names[each] for each in parameters_of(optimizer)]


def _find_shards(folder: Path) -> Path:
    for candidate in (folder, folder / f"{FSDP_MODEL_NAME}_0"):
        if (candidate / ".metadata").is_file():
            return candidate
    raise SettingError(
        f"{folder} holds no sharded weights: there is no .metadata file in it, or in a {FSDP_MODEL_NAME}_0 inside it. "
        "Pass a folder that was saved with SHARDED_STATE_DICT."
    )
