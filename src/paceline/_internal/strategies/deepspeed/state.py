"""The weights and checkpoints of DeepSpeed's engines."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError
from paceline._internal.core.torch_private.dynamo import without_compilation
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.process import warn
from paceline._internal.strategies.deepspeed import parts, resharding
from paceline._internal.strategies.deepspeed.partitions import partition_count
from paceline._internal.strategies.deepspeed.shared_engine import SharedEngineModel
from paceline._internal.strategies.deepspeed.write_errors import write_errors_deferred
from paceline._internal.strategies.state.access import ENGINE_TAG, ENGINE_WEIGHTS, SHARED_ENGINE, Layout, StateAccess
from paceline._internal.strategies.state.model_tensors import is_extra_state, live_tensors, set_extra_state
from paceline._internal.strategies.state.parts import WeightPart
from paceline._internal.strategies.state.saved import SavedState
from paceline._internal.strategies.state.whole import BroadcastState

# The attribute under which an engine holds the strategy's record of it.
TRAINING = "_paceline_training"


class DeepSpeedState(StateAccess):
    """An engine that trains writes its own files. One that only evaluates has its whole weights in one file."""

    def layout_of(self, model: nn.Module) -> Layout:
        is_held = engine_of(model) is not None or any(map(is_partitioned, model.parameters()))
        return "engine" if is_held else super().layout_of(model)

    def is_sharded(self, optimizer: Any) -> bool:
        return _engine_behind(optimizer) is not None or super().is_sharded(optimizer)

    def get_model_state(self, model: nn.Module) -> dict[str, Any]:
        """Of an engine's model, only the shapes and the ties are true."""
        if self.layout_of(model) != "engine":
            return super().get_model_state(model)
        tensors = live_tensors(model)
        shaped = {id(each): torch.empty(1).expand(each.ds_shape) for each in tensors.values() if is_partitioned(each)}
        return {name: shaped.get(id(each), each) for name, each in tensors.items()}

    @torch.no_grad()
    def set_model_state(
        self, model: nn.Module, saved: SavedState, sources: Mapping[str, str], options: Mapping[str, Any]
    ) -> None:
        if self.layout_of(model) != "engine":
            return super().set_model_state(model, saved, sources, options)
        engine, live = engine_of(model), live_tensors(model)
        targets = {live[name]: each for name, each in sources.items() if name in live and not is_extra_state(name)}
        with resharding.changing_weights(engine):
            for target, source in targets.items():
                with _gathered(target, modifier_rank=0):
                    if self.process.world.rank == 0 or not is_partitioned(target):
                        target.copy_(saved.read_at((source,)))
        if _trains(engine):
            resharding.set_master_weights(engine, saved, targets)
            _discard_gradients(engine)
        set_extra_state(model, {name: saved.read_at((sources[name],)) for name in sources if is_extra_state(name)})

    def optimizer_as_built(self, optimizer: Any) -> Any:
        if (engine := _engine_behind(optimizer)) is None:
            return optimizer
        return SimpleNamespace(param_groups=[{"params": group} for group in vars(engine)[TRAINING].groups])

    def check_optimizer_state(self, optimizer: Any, saved: SavedState) -> None:
        if (engine := _engine_behind(optimizer)) is not None:
            resharding.check_optimizer_state(engine, vars(engine)[TRAINING].groups, saved)

    def set_optimizer_state(self, optimizer: Any, saved: SavedState) -> None:
        if (engine := _engine_behind(optimizer)) is None:
            return super().set_optimizer_state(optimizer, saved)
        resharding.set_optimizer_state(engine, vars(engine)[TRAINING].groups, saved)

    def set_engine_progress(self, model: nn.Module, progress: Mapping[str, Any]) -> None:
        if not _trains(engine := engine_of(model)):
            return
        for name in progress.keys() & {"global_steps", "global_samples", "skipped_steps"}:
            setattr(engine, name, progress[name])
        if engine.lr_scheduler is not None and progress.get("lr_scheduler"):
            engine.lr_scheduler.load_state_dict(progress["lr_scheduler"])
        scaler, saved = getattr(engine.optimizer, "loss_scaler", None), progress.get("loss_scaler", {})
        if scaler is not None and scaler.dynamic and saved.get("dynamic"):
            vars(scaler).update(saved)
        elif engine.fp16_enabled() and engine.dynamic_loss_scale():
            warn("The checkpoint has no loss scale that DeepSpeed can take, so fp16's loss scale starts afresh.")

    def can_load_engine(self, model: nn.Module, folder: Path) -> bool:
        engine = engine_of(model)
        if not _trains(engine) or not (folder / ENGINE_TAG).exists():
            return self.layout_of(model) == "engine"  # If they do not fit, `load_engine` says why.
        return has_layout_of(engine, folder / ENGINE_TAG)

    def part_of(self, weight: torch.Tensor) -> WeightPart:
        return parts.part_of(weight, self.process.world)

    def release_gathered(self, model: nn.Module) -> None:
        parts.release_gathered(model)

    def save_engine(self, model: nn.Module, folder: Path, **options: Any) -> None:
        engine, world = engine_of(model), self.process.world
        if _is_saved_by_another(model):
            if world.rank == 0 or engine.use_node_local_storage():
                (folder / SHARED_ENGINE).write_text(
                    "This model is saved with the first one that its optimizer trains.\n"
                )
            return
        if _trains(engine):
            with write_errors_deferred(engine):
                engine.save_checkpoint(str(folder), **{**options, "tag": ENGINE_TAG})
            return
        whole = whole_state(engine.module if engine else model, world)
        if world.rank == 0:
            with open(
                folder / ENGINE_WEIGHTS, "wb"
            ) as file:  # Given a path, torch would not say that the disk is full.
                torch.save(whole, file)

    def load_engine(self, model: nn.Module, folder: Path, **options: Any) -> None:
        engine, world = engine_of(model), self.process.world
        if _is_saved_by_another(model) != (folder / SHARED_ENGINE).exists():
            raise SettingError(
                f"The model of {folder} shared its optimizer with other models than it does now. "
                "Prepare the same objects, in the same order, as the run that saved it."
            )
        if _is_saved_by_another(model):
            return
        if not (folder / (ENGINE_TAG if _trains(engine) else ENGINE_WEIGHTS)).exists():
            raise SettingError(
                f"{folder} holds a model {'without' if _trains(engine) else 'with'} an optimizer. "
                "Prepare the same objects, in the same order, as the run that saved it."
            )
        if not _trains(engine):
            whole = torch.load(folder / ENGINE_WEIGHTS, weights_only=True) if world.rank == 0 else None
            _load_whole(model, BroadcastState(whole, str(folder), world))
            return
        if engine.load_checkpoint(str(folder), **{**options, "tag": ENGINE_TAG})[0] is None:
            raise SettingError(
                f"DeepSpeed found no state for this rank in {folder}. Resume with the config that saved."
            )
        _discard_gradients(engine)


def has_layout_of(engine: Any, tag: Path) -> bool:
    """Whether the files of this tag are sharded as the engine is. DeepSpeed itself loads no others."""
    if engine.use_node_local_storage():  # No node sees enough to tell, or to convert them.
        return True
    shards = len(list(tag.glob("*zero_pp_rank_*_optim_states.pt")))
    is_stage_3 = any(tag.glob("zero_pp_rank_*_model_states.pt"))
    return (shards, is_stage_3) == (partition_count(engine), engine.zero_optimization_partition_weights())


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


def _discard_gradients(engine: Any) -> None:
    if (training := vars(engine).get(TRAINING)) is not None and training.driver.holds_gradients:
        training.driver.discard_gradients()


def _engine_behind(optimizer: Any) -> Any:
    return getattr(getattr(optimizer, "engine", None), "engine", None)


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
