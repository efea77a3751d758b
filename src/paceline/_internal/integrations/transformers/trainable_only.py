"""`save_trainable_only` under Trainer.

A file of Paceline's takes the place of the model's, so that `from_pretrained` cannot load a part of a model for the
whole. A PEFT model's adapter is saved as usual, beside that file. ZeRO's files leave the frozen weights out themselves.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import trainer as trainer_module
from transformers.trainer import Trainer

from paceline._internal.checkpoint import dcp, frozen, matching
from paceline._internal.checkpoint.trainer_format.files import TrainerFiles, on_all
from paceline._internal.core.settings import conflict
from paceline._internal.core.settings.checkpointing import SAVE_TRAINABLE_ONLY
from paceline._internal.core.transformers_private import saving as private
from paceline._internal.core.transformers_private.trainer import LOAD_OPTIMIZER
from paceline._internal.integrations.transformers.overrides import extended, replaced
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.integrations.transformers.saver import announce_save
from paceline._internal.integrations.transformers.zero_layouts import saved_weights, zero_tag
from paceline._internal.runtime import process
from paceline._internal.strategies.state.access import StateAccess
from paceline._internal.strategies.unwrap import is_peft_model


def is_wanted(trainer: Any) -> bool:
    return SAVE_TRAINABLE_ONLY.resolve().value


def _access(trainer: Any) -> StateAccess:
    access: StateAccess = trainer.accelerator._strategy.state
    return access


def _files(folder: str | os.PathLike[str]) -> TrainerFiles:
    return TrainerFiles(folder, frozen.TRAINER_WEIGHTS, 0, "model")


def _left_out_of(checkpoint: Any) -> frozen.LeftOut:
    return frozen.read(Path(checkpoint), process.current().world).get(0, {})


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if is_wanted(trainer) and trainer.args.push_to_hub and not is_peft_model(trainer.model):
        raise conflict(SAVE_TRAINABLE_ONLY.resolve(), "push_to_hub=True", "The Hub needs whole models, or adapters.")
    if not trainer.is_deepspeed_enabled:
        return train(trainer, *args, **kwargs)

    def load_engine(load: Callable[..., Any], engine: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        _note_start(trainer)
        if left_out := _left_out_of(checkpoint):
            frozen.verify(_access(trainer), engine, left_out, process.current().world, checkpoint, strict=True)
            kwargs["load_module_strict"] = False
        return load(engine, checkpoint, *args, **kwargs)

    with extended(trainer_module, "deepspeed_load_checkpoint", load_engine):
        return train(trainer, *args, **kwargs)


def _save(save: Callable[..., Any], trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_wanted(trainer):
        return save(trainer, model, trial, *args, **kwargs)
    access, run_dir = _access(trainer), getattr(trainer, private.OUTPUT_DIR)(trial=trial)
    folder = Path(run_dir, f"checkpoint-{trainer.state.global_step}")
    left_out = frozen.left_out(access, trainer.model, process.current().world)

    def save_engine(save_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with frozen.hidden({0: trainer.model}, {0: left_out}):
            return save_checkpoint(*args, **kwargs | {"exclude_frozen_parameters": bool(left_out)})

    def save_no_model(*_: Any, **__: Any) -> None:
        announce_save(trainer, folder)

    with ExitStack() as stack:
        if trainer.is_deepspeed_enabled:
            stack.enter_context(extended(trainer.model_wrapped, "save_checkpoint", save_engine))
        if left_out:
            folder.mkdir(parents=True, exist_ok=True)
            if not trainer.is_deepspeed_enabled:
                state = frozen.without(access.get_model_state(trainer.model), left_out)
                _files(folder).save(state, is_whole=not dcp.is_sharded(state), use_dcp=True)
            if trainer.args.should_save:
                (folder / frozen.FILE).write_bytes(frozen.to_bytes({0: left_out}))
        needs_model_file = is_peft_model(trainer.model) or (
            trainer.is_deepspeed_enabled and trainer.args.save_only_model
        )
        if left_out and not needs_model_file:
            stack.enter_context(replaced(trainer, "save_model", save_no_model))
            stack.enter_context(replaced(trainer_module, "save_fsdp_model", lambda *_, **__: None))
        return save(trainer, model, trial, *args, **kwargs)


def _note_start(trainer: Any) -> None:
    if is_wanted(trainer):
        frozen.note_start(_access(trainer), [trainer.model])


def _load_model(load: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    """This may come before `prepare`, so the weights are loaded with the optimizer."""
    _note_start(trainer)
    is_left_to_us = trainer.is_in_train and Path(resume_from_checkpoint, frozen.FILE).exists()
    if is_left_to_us and not is_peft_model(trainer.model):
        return None
    return load(trainer, resume_from_checkpoint, *args, **kwargs)


def _load_weights(trainer: Any, checkpoint: Any) -> bool:
    """False if the checkpoint has no such file."""
    left_out = {} if checkpoint is None or trainer.is_deepspeed_enabled else _left_out_of(checkpoint)
    if not left_out:
        return False
    access, model = _access(trainer), trainer.model
    frozen.verify(access, model, left_out, process.current().world, checkpoint, strict=True)
    if process.current().world.broadcast_object(zero_tag(Path(checkpoint)) is not None):
        saved = on_all(f"read {checkpoint}", lambda: saved_weights(model, Path(checkpoint)))
    else:
        saved = _files(checkpoint).open()
    live = frozen.without(access.get_model_state(model), left_out)
    sources = on_all(f"read {saved.source}", lambda: matching.check_model(live, saved))
    on_all(f"read {saved.source}", lambda: access.set_model_state(model, saved, sources, {"strict": False}))
    return True


def _resume(load: Callable[..., Any], trainer: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    _load_weights(trainer, checkpoint)
    return load(trainer, checkpoint, *args, **kwargs)


def _load_best(load: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    return None if _load_weights(trainer, trainer.state.best_model_checkpoint) else load(trainer, *args, **kwargs)


PATCHES = [
    Patch(Trainer, "train", _train),
    Patch(Trainer, private.SAVE_CHECKPOINT, _save, ("model", "trial")),
    Patch(Trainer, private.OUTPUT_DIR, parameters=("trial",)),
    Patch(Trainer, private.LOAD_MODEL, _load_model, ("resume_from_checkpoint",)),
    Patch(Trainer, LOAD_OPTIMIZER, _resume, ("checkpoint",)),
    Patch(Trainer, private.LOAD_BEST_MODEL, _load_best),
    Patch(trainer_module, "deepspeed_load_checkpoint", parameters=("deepspeed_engine", "checkpoint_path")),
]
