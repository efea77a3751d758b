"""The weights and checkpoints of DeepSpeed's engines."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError
from paceline._internal.core.torch_private.dynamo import without_compilation
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.deepspeed.shared_engine import SharedEngineModel
from paceline._internal.strategies.deepspeed.write_errors import write_errors_deferred
from paceline._internal.strategies.state.access import Layout, StateAccess
from paceline._internal.strategies.state.model_tensors import is_extra_state, live_tensors, set_extra_state
from paceline._internal.strategies.state.whole import BroadcastState

# The attribute under which an engine holds the strategy's record of it.
TRAINING = "_paceline_training"
_TAG = "engine"
_WEIGHTS = "weights.pt"
_SHARED = "shared.txt"


class DeepSpeedState(StateAccess):
    """An engine that trains writes its own files. One that only evaluates has its whole weights in one file."""

    engine_types = frozenset(
        {
            "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
            "deepspeed.runtime.fp16.loss_scaler.LossScaler",
            "deepspeed.runtime.zero.config.ZeroStageEnum",
            "deepspeed.utils.tensor_fragment.fragment_address",
        }
    )

    def layout_of(self, model: nn.Module) -> Layout:
        is_held = engine_of(model) is not None or any(map(is_partitioned, model.parameters()))
        return "engine" if is_held else super().layout_of(model)

    def save_engine(self, model: nn.Module, folder: Path, **options: Any) -> None:
        engine, world = engine_of(model), self.process.world
        if _is_saved_by_another(model):
            if world.rank == 0 or engine.use_node_local_storage():
                (folder / _SHARED).write_text("This model is saved with the first one that its optimizer trains.\n")
            return
        if _trains(engine):
            with write_errors_deferred(engine):
                engine.save_checkpoint(str(folder), **{**options, "tag": _TAG})
            return
        whole = whole_state(engine.module if engine else model, world)
        if world.rank == 0:
            with open(folder / _WEIGHTS, "wb") as file:  # Given a path, torch would not say that the disk is full.
                torch.save(whole, file)

    def load_engine(self, model: nn.Module, folder: Path, **options: Any) -> None:
        engine, world = engine_of(model), self.process.world
        if _is_saved_by_another(model) != (folder / _SHARED).exists():
            raise SettingError(
                f"The model of {folder} shared its optimizer with other models than it does now. "
                "Prepare the same objects, in the same order, as the run that saved it."
            )
        if _is_saved_by_another(model):
            return
        if not (folder / (_TAG if _trains(engine) else _WEIGHTS)).exists():
            raise SettingError(
                f"{folder} holds a model {'without' if _trains(engine) else 'with'} an optimizer. "
                "Prepare the same objects, in the same order, as the run that saved it."
            )
        if not _trains(engine):
            whole = torch.load(folder / _WEIGHTS, weights_only=True) if world.rank == 0 else None
            _load_whole(model, BroadcastState(whole, str(folder), world))
            return
        saved_on = len(list((folder / _TAG).glob("*zero_pp_rank_*_optim_states.pt")))
        if saved_on not in (0, world.size) and not engine.use_node_local_storage():
            raise SettingError(
                f"{folder} was sharded by ZeRO over {saved_on} processes, and this run has {world.size}. Resume on "
                f"{saved_on}, or take the weights alone with the zero_to_fp32.py in that folder."
            )
        if engine.load_checkpoint(str(folder), **{**options, "tag": _TAG})[0] is None:
            raise SettingError(
                f"DeepSpeed found no state for this rank in {folder}. Resume with the config that saved."
            )
        if (training := vars(engine).get(TRAINING)) is not None and training.driver.holds_gradients:
            training.driver.discard_gradients()


def engine_of(model: nn.Module) -> Any:
    model = without_compilation(model)
    if isinstance(model, SharedEngineModel):
        return model.engine
    return model if isinstance(model, importlib.import_module("deepspeed").DeepSpeedEngine) else None


def is_partitioned(tensor: object) -> bool:
    """Whether ZeRO stage 3 has sharded it, and left an empty tensor in its place."""
    return hasattr(tensor, "ds_id")


def whole_state(model: nn.Module, world: Group) -> dict[str, Any]:
    """Copies on the CPU, since the engine's weights are views of one buffer. At stage 3, on rank 0 only."""
    tensors, engine = live_tensors(model), engine_of(model)
    is_sharded = any(map(is_partitioned, tensors.values()))
    if is_sharded and engine is not None and _forbids_gathering(engine.config):
        raise SettingError(
            "ZeRO stage 3 shards the model, and stage3_gather_16bit_weights_on_model_save (zero3_save_16bit_model) "
            "is false. Set it to true, or use save_state and DeepSpeed's zero_to_fp32.py."
        )
    keeps = world.rank == 0 or not is_sharded
    copies: dict[int, Any] = {}
    for value in tensors.values():
        if id(value) not in copies:
            with _gathered(value):
                is_tensor = isinstance(value, torch.Tensor)
                copies[id(value)] = value.detach().to("cpu", copy=True) if keeps and is_tensor else value
    return {name: copies[id(value)] for name, value in tensors.items()} if keeps else {}


@torch.no_grad()
def _load_whole(model: nn.Module, saved: BroadcastState) -> None:
    targets = live_tensors(model)
    shapes = {name: _whole_shape(each) for name, each in targets.items() if not is_extra_state(name)}
    saved_shapes = {name: _whole_shape(each) for name, each in saved.outline.items() if not is_extra_state(name)}
    for name in {**shapes, **saved_shapes}:
        if shapes.get(name) != saved_shapes.get(name):
            raise SettingError(
                f"{saved.source} does not fit the model: {name} is {saved_shapes.get(name, 'missing')} in the file and "
                f"{shapes.get(name, 'missing')} in the model. Build the model as the run that saved it did."
            )
    for name in (name for name in shapes if isinstance(targets[name], torch.Tensor)):
        whole = saved.receive((name,))
        with _gathered(targets[name], modifier_rank=0):
            targets[name].copy_(whole)
    saved.outline = {name: each for name, each in saved.outline.items() if is_extra_state(name)}
    set_extra_state(model, saved.read())


def _whole_shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "ds_shape", getattr(value, "shape", ())))


def _gathered(tensor: Any, modifier_rank: int | None = None) -> Any:
    zero = importlib.import_module("deepspeed").zero
    return zero.GatheredParameters([tensor], modifier_rank=modifier_rank, enabled=is_partitioned(tensor))


def _forbids_gathering(config: Mapping[str, Any]) -> bool:
    return config["zero_optimization"].get("stage3_gather_16bit_weights_on_model_save") is False


def _is_saved_by_another(model: nn.Module) -> bool:
    model = without_compilation(model)
    return isinstance(model, SharedEngineModel) and model.index_in_engine > 0


def _trains(engine: Any) -> bool:
    return getattr(engine, "basic_optimizer", None) is not None
