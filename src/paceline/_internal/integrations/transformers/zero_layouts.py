"""Resuming Trainer from ZeRO's checkpoint on another process count or strategy, and under ZeRO from any other."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, Trainer

from paceline._internal.checkpoint import dcp, frozen, matching
from paceline._internal.checkpoint.conversion import fit_scheduler
from paceline._internal.checkpoint.reading import SavedFile
from paceline._internal.checkpoint.serialization import load_pickled
from paceline._internal.checkpoint.trainer_format import api
from paceline._internal.checkpoint.trainer_format.files import on_all
from paceline._internal.checkpoint.zero_files import ZeroFiles
from paceline._internal.core.errors import SettingError
from paceline._internal.core.transformers_private.saving import LOAD_BEST_MODEL, LOAD_MODEL
from paceline._internal.core.transformers_private.trainer import LOAD_OPTIMIZER
from paceline._internal.integrations.transformers.other_layouts import SHARDED_OPTIMIZERS, whole_weights
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.runtime import process
from paceline._internal.strategies.deepspeed.state import DeepSpeedState, engine_of, has_layout_of
from paceline._internal.strategies.state.model_tensors import live_tensors
from paceline._internal.strategies.state.saved import SavedState

_OPTIMIZERS = (*SHARDED_OPTIMIZERS, OPTIMIZER_NAME)


def _load_weights(load: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any, model: Any = None) -> Any:
    if trainer.is_deepspeed_enabled or not _is_foreign(resume_from_checkpoint, None):
        return load(trainer, resume_from_checkpoint, model)
    _set_weights(trainer, trainer.model if model is None else model, Path(resume_from_checkpoint))


def _load_best(load: Callable[..., Any], trainer: Any) -> Any:
    if trainer.is_deepspeed_enabled or not _is_foreign(trainer.state.best_model_checkpoint, None):
        return load(trainer)
    _set_weights(trainer, trainer.model, Path(trainer.state.best_model_checkpoint))


def _load_engine(
    load: Callable[..., Any], deepspeed_engine: Any, checkpoint_path: Any, *args: Any, **kwargs: Any
) -> Any:
    if not _is_foreign(checkpoint_path, engine_of(deepspeed_engine)):
        return load(deepspeed_engine, checkpoint_path, *args, **kwargs)
    _set_engine_weights(deepspeed_engine, Path(checkpoint_path))


def _load_optimizer(load: Callable[..., Any], trainer: Any, checkpoint: Any) -> Any:
    engine = engine_of(trainer.model_wrapped) if trainer.is_deepspeed_enabled else None
    if checkpoint is None or not _is_foreign(checkpoint, engine):
        return load(trainer, checkpoint)
    folder, access, model = Path(checkpoint), trainer.accelerator._strategy.state, trainer.model
    optimizer = next(
        each for each in reversed(trainer.accelerator._optimizers) if _is_or_wraps(each, trainer.optimizer)
    )
    built, places = access.optimizer_as_built(optimizer), access.parameter_names(optimizer, [model])
    if any(None in group for group in places):
        raise SettingError(
            f"The optimizer has weights that are not in the model, so it cannot be resumed from {folder}."
        )
    names = [[name for _, name in group] for group in places]

    def read() -> tuple[SavedState, SavedState, ZeroFiles | None]:
        files = _zero_files(folder)
        saved = files.optimizer(names, built.param_groups) if files else _open(folder, _OPTIMIZERS, "optimizer")
        saved.outline = {"state": {}, **saved.outline}  # Flattening drops an empty dict.
        keys = [group["params"] for group in saved.outline["param_groups"]]
        if any(isinstance(key, str) for group in keys for key in group) and [*map(list, keys)] != names:
            raise SettingError(f"The optimizer saved in {saved.source} has other weights. Build the same one.")
        matching.check_optimizer(built, saved)
        access.check_optimizer_state(optimizer, saved)
        is_in_engine = files is not None and not (folder / SCHEDULER_NAME).exists()
        schedule = files.progress["lr_scheduler"] if files and is_in_engine else load_pickled(folder / SCHEDULER_NAME)
        return saved, SavedFile(schedule, str(folder)), files

    saved, schedule, files = on_all(f"read {folder}", read)
    if (
        files is not None and not files.has_names and (engine or not (folder / frozen.FILE).exists())
    ):  # Only the optimizer tells which master weight is which.
        _set_engine_weights(engine, folder, names) if engine else _set_weights(trainer, model, folder, names)
    on_all(f"load {folder}", lambda: access.set_optimizer_state(optimizer, saved))
    if engine is not None:
        access.set_engine_progress(engine, files.progress if files else {})
    fit_scheduler(schedule, trainer.lr_scheduler, built)
    trainer.lr_scheduler.load_state_dict(schedule.outline)


def _is_or_wraps(prepared: Any, optimizer: Any) -> bool:
    """Under DeepSpeed, older Trainers keep the optimizer that they built."""
    return prepared is optimizer or optimizer in (prepared.optimizer, getattr(prepared.optimizer, "optimizer", None))


def _is_foreign(checkpoint: Any, engine: Any) -> bool:
    """Whether it has to be converted, from or for DeepSpeed. All ranks call."""
    folder, tag = Path(checkpoint), zero_tag(Path(checkpoint))
    if engine is None or tag is None:
        found = tag is not None or (engine is not None and any((folder / each).exists() for each in _OPTIMIZERS))
    else:
        found = not has_layout_of(engine, tag)
    return process.current().world.broadcast_object(found)


def zero_tag(folder: Path) -> Path | None:
    return max(folder.glob("global_step*/"), default=None)


def _zero_files(folder: Path) -> ZeroFiles | None:
    return None if (tag := zero_tag(folder)) is None else ZeroFiles(tag, str(folder), {})


def _open(folder: Path, choices: tuple[str, ...], root: str) -> SavedState:
    path = next((folder / each for each in choices if (folder / each).exists()), folder / choices[0])
    if path.is_dir():
        return dcp.Reader(path, str(path), root)
    return SavedFile(load_pickled(path, "cpu", mmap=True), str(path))


def saved_weights(model: Any, folder: Path, names: Any = ()) -> SavedState:
    if (files := _zero_files(folder)) is not None:
        return files.weights(groups=names)
    for stem in (frozen.TRAINER_WEIGHTS, api.FSDP_MODEL_NAME):
        if any(folder.glob(f"{stem}*")):
            return _open(folder, (f"{stem}_0", f"{stem}.bin"), "model")
    return SavedFile(whole_weights(folder, model), str(folder))


def _set_weights(trainer: Any, model: Any, folder: Path, names: Any = ()) -> None:
    saved = on_all(f"read {folder}", lambda: saved_weights(model, folder, names))
    api.load_weights(trainer.accelerator, model, saved, adapter_only=True)


def _set_engine_weights(engine: Any, folder: Path, names: Any = ()) -> None:
    access, saved = (
        DeepSpeedState(process.current()),
        on_all(f"read {folder}", lambda: saved_weights(engine, folder, names)),
    )
    own_name, shapes = {id(each): name for name, each in live_tensors(engine).items()}, access.get_model_state(engine)
    wanted = {name: own_name.get(id(each), name) for name, each in api.tensors_to_load(engine, saved, True).items()}
    left_out = frozen.read(folder, process.current().world).get(0, {})  # `trainable_only` has verified those.
    wanted = {name: own for name, own in wanted.items() if own not in left_out}
    sources = on_all(
        f"read {folder}", lambda: matching.check_model({n: shapes[own] for n, own in wanted.items()}, saved)
    )
    access.set_model_state(engine, saved, {wanted[name]: source for name, source in sources.items()}, {})


PATCHES = [
    Patch(Trainer, LOAD_MODEL, _load_weights, ("resume_from_checkpoint", "model")),
    Patch(Trainer, LOAD_OPTIMIZER, _load_optimizer, ("checkpoint",)),
    Patch(Trainer, LOAD_BEST_MODEL, _load_best),
    Patch(transformers.trainer, "deepspeed_load_checkpoint", _load_engine, ("deepspeed_engine", "checkpoint_path")),
]
