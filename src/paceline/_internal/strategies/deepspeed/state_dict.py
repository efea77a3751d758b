"""The weights and checkpoints of DeepSpeed's engines."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.fsdp.state_dict import LoadResult, arriving, sharded_state
from paceline._internal.strategies.unwrap import is_compiled_module

_TAG = "engine"
_WEIGHTS = "weights.pt"


def engine_of(model: nn.Module) -> Any:
    model = model.get_submodule("_orig_mod") if is_compiled_module(model) else model
    return model if isinstance(model, importlib.import_module("deepspeed").DeepSpeedEngine) else None


def _gathered(tensor: Any, modifier_rank: int | None = None) -> Any:
    zero = importlib.import_module("deepspeed").zero
    return zero.GatheredParameters([tensor], modifier_rank=modifier_rank, enabled=hasattr(tensor, "ds_id"))


def whole_state(model: nn.Module, world: Group) -> dict[str, Any]:
    """Copies on the CPU, since the engine's weights are views of one buffer. At stage 3, on the main process only."""
    tensors, engine = sharded_state(model), engine_of(model)
    is_split = any(hasattr(each, "ds_id") for each in tensors.values())
    if is_split and engine is not None and _forbids_gathering(engine.config):
        raise SettingError(
            "ZeRO stage 3 splits the model, and stage3_gather_16bit_weights_on_model_save (zero3_save_16bit_model) "
            "is false. Set it to true, or use save_state and DeepSpeed's zero_to_fp32.py."
        )
    keeps = world.rank == 0 or not is_split
    copies: dict[int, Any] = {}
    for value in tensors.values():
        if id(value) not in copies:
            with _gathered(value):
                is_tensor = isinstance(value, torch.Tensor)
                copies[id(value)] = value.detach().to("cpu", copy=True) if keeps and is_tensor else value
    return {name: copies[id(value)] for name, value in tensors.items()} if keeps else {}


def _forbids_gathering(config: Mapping[str, Any]) -> bool:
    return config["zero_optimization"].get("stage3_gather_16bit_weights_on_model_save") is False


def load_whole(model: nn.Module, state: Mapping[str, Any], world: Group, strict: bool) -> LoadResult:
    """Sets the optimizer's fp32 copies too, or its next step would bring the old weights back."""
    result, pairs = arriving(model, state, world, strict)
    utilities = importlib.import_module("deepspeed.utils")
    with torch.no_grad():
        for target, whole in pairs:
            with _gathered(target, modifier_rank=0):
                target.copy_(whole)
            if target.requires_grad and hasattr(target, "_z3_optimizer"):
                utilities.safe_set_local_fp32_param(target, _own_part(whole, world))
            elif target.requires_grad and hasattr(target, "_hp_mapping"):
                utilities.safe_set_full_fp32_param(target, whole.float())
    optimizer = getattr(engine_of(model), "optimizer", None)
    if hasattr(optimizer, "fp32_groups_flat") and hasattr(optimizer, "refresh_fp32_params"):
        optimizer.refresh_fp32_params()  # type: ignore[union-attr]
    return result


def _own_part(whole: torch.Tensor, world: Group) -> torch.Tensor:
    """Stage 3 cuts a tensor into equal parts."""
    return nn.functional.pad(whole.float().flatten(), (0, -whole.numel() % world.size)).chunk(world.size)[world.rank]


def _trains(engine: Any) -> bool:
    return getattr(engine, "basic_optimizer", None) is not None


def save(model: nn.Module, folder: Path, world: Group, options: Mapping[str, Any]) -> None:
    engine = engine_of(model)
    if _trains(engine):
        engine.save_checkpoint(str(folder), **{**options, "tag": _TAG})
        return
    whole = whole_state(engine.module if engine else model, world)
    if world.rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(whole, folder / _WEIGHTS)


def load(model: nn.Module, folder: Path, world: Group, options: Mapping[str, Any]) -> None:
    engine = engine_of(model)
    if not (folder / (_TAG if _trains(engine) else _WEIGHTS)).exists():
        raise SettingError(
            f"{folder} holds a model {'without' if _trains(engine) else 'with'} an optimizer. "
            "Prepare the same objects, in the same order, as the run that saved it."
        )
    if not _trains(engine):
        load_whole(model, torch.load(folder / _WEIGHTS, weights_only=True) if world.rank == 0 else {}, world, True)
        return
    saved_on = len(list((folder / _TAG).glob("*zero_pp_rank_*_optim_states.pt")))
    if saved_on not in (0, world.size) and not engine.use_node_local_storage():
        raise SettingError(
            f"{folder} was split by ZeRO over {saved_on} processes, and this run has {world.size}. Resume on "
            f"{saved_on}, or take the weights alone with the zero_to_fp32.py in that folder."
        )
    if engine.load_checkpoint(str(folder), **{**options, "tag": _TAG})[0] is None:
        raise SettingError(f"DeepSpeed found no state for this process in {folder}. Resume with the config that saved.")
