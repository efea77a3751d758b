"""With `sync_ref_model`, TRL changes its reference model during the training, and saves it in no checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from transformers.trainer import Trainer

from paceline._internal.checkpoint import dcp, matching
from paceline._internal.checkpoint.trainer_format.files import TrainerFiles, on_all
from paceline._internal.core.transformers_private import saving as private
from paceline._internal.core.transformers_private.trainer import LOAD_OPTIMIZER
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.runtime import process
from paceline._internal.strategies.state.access import StateAccess

_STEM = "reference_weights"


def is_wanted(trainer: Any) -> bool:
    return getattr(trainer.args, "sync_ref_model", False) and getattr(trainer, "ref_model", None) is not None


def _access(trainer: Any) -> StateAccess | None:
    """None under ZeRO-3, where TRL shards the model in an engine of its own."""
    strategy, plugin = trainer.accelerator._strategy, getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if plugin is None:
        access: StateAccess = strategy.state
        return access
    return None if plugin.zero_stage == 3 else StateAccess(strategy.process)


def _save(save: Callable[..., Any], trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    result = save(trainer, model, trial, *args, **kwargs)
    if is_wanted(trainer) and not trainer.args.save_only_model and (access := _access(trainer)):
        run_dir, state = getattr(trainer, private.OUTPUT_DIR)(trial=trial), access.get_model_state(trainer.ref_model)
        files = TrainerFiles(os.path.join(run_dir, f"checkpoint-{trainer.state.global_step}"), _STEM, 0, "model")
        files.save(state, is_whole=not dcp.is_sharded(state), use_dcp=True)
    return result


def _resume(load: Callable[..., Any], trainer: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    if checkpoint is not None and is_wanted(trainer):
        _load(trainer, os.fspath(checkpoint))
    return load(trainer, checkpoint, *args, **kwargs)


def _load(trainer: Any, checkpoint: str) -> None:
    world, access, model = process.current().world, _access(trainer), trainer.ref_model
    is_saved = world.broadcast_object(world.rank == 0 and any(_STEM in name for name in os.listdir(checkpoint)))
    if access is None or not is_saved:
        cause = f"{checkpoint} does not hold it" if access else "ZeRO-3 neither saves nor loads it, as FSDP would"
        process.warn(
            f"sync_ref_model changes the reference model, and {cause}. So the run goes on against the initial "
            "reference model, and will differ from an unbroken one."
        )
        return
    saved = TrainerFiles(checkpoint, _STEM, 0, "model").open()
    sources = on_all(f"read {saved.source}", lambda: matching.check_model(access.get_model_state(model), saved))
    on_all(f"read {saved.source}", lambda: access.set_model_state(model, saved, sources, {}))


PATCHES = [
    Patch(Trainer, private.SAVE_CHECKPOINT, _save, ("model", "trial")),
    Patch(Trainer, private.OUTPUT_DIR, parameters=("trial",)),
    Patch(Trainer, LOAD_OPTIMIZER, _resume, ("checkpoint",)),
]
