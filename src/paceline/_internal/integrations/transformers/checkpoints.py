"""Trainer's checkpoints appear whole and are verified. On request, a job also saves on a signal, and resumes itself."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from transformers import trainer_utils
from transformers.trainer import Trainer
from transformers.trainer_callback import CallbackHandler, TrainerState

from paceline._internal.checkpoint.schedule import SaveSchedule
from paceline._internal.checkpoint.trainer_format.record import Record
from paceline._internal.core.environment import patch_environment
from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.settings.checkpointing import CHECKPOINT_EVERY
from paceline._internal.core.transformers_private import saving as private
from paceline._internal.integrations.transformers.overrides import replaced
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.integrations.transformers.preemption import Preemption
from paceline._internal.integrations.transformers.resuming import Resumed, choose_checkpoint
from paceline._internal.integrations.transformers.saver import Saver, active, announce_save
from paceline._internal.loop.callbacks.check_recorder import is_recording
from paceline._internal.runtime import process

_train_calls: Counter[str] = Counter()
_warnings = process.Warnings()


def is_wanted(trainer: Any) -> bool:
    return bool(trainer.args.save_strategy != "no" or _asks_for_restarts())


def _asks_for_restarts() -> bool:
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return may_restart or CHECKPOINT_EVERY.resolve().value is not None


def _train(
    train: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    ignore_keys_for_eval: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_recording() or _commits_later(trainer):
        return train(trainer, resume_from_checkpoint, trial, ignore_keys_for_eval, *args, **kwargs)
    with Saver(trainer).installed() as saver, ExitStack() as stack:
        saver.keep_best.check()
        by_itself, every = _asks_for_restarts() and _can_restart(trainer, trial), CHECKPOINT_EVERY.resolve().value
        run = os.path.abspath(trainer.args.output_dir)
        # A second stage or fold that saves into the same folder must not resume from the first one's checkpoints.
        saver.record = Record(train_call=_train_calls[run] if by_itself else 0)
        _train_calls[run] += 1
        checkpoint = choose_checkpoint(saver, resume_from_checkpoint, by_itself)
        if checkpoint and checkpoint is not True:
            stack.enter_context(_added(trainer, Resumed(saver, checkpoint, by_itself, ignore_keys_for_eval, stack)))
            if by_itself and os.path.dirname(os.path.abspath(checkpoint)) == run:
                # The run has had that evaluation, and another would count towards early stopping.
                stack.enter_context(replaced(trainer.args, "eval_on_start", False))
        if by_itself:
            saver.in_background = every is not None
            stack.enter_context(replaced(trainer.args, "save_only_model", False))
            stack.enter_context(
                _added(trainer, stack.enter_context(Preemption(saver, SaveSchedule(every)).installed()))
            )
        return train(trainer, checkpoint, trial, ignore_keys_for_eval, *args, **kwargs)


def _can_restart(trainer: Any, trial: Any) -> bool:
    every = CHECKPOINT_EVERY.resolve()
    if trial is not None or trainer.hp_search_backend is not None:
        _warnings.once(
            "search", "A hyperparameter search does not save on a signal, and starts afresh after a restart."
        )
        return False
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        reason = "Trainer cannot resume a model that transformers has sharded with a DistributedConfig."
        if every.value is not None:
            raise UnsupportedError(f"{every} cannot work here. {reason} Use the argument fsdp instead.")
        _warnings.once("sharded", f"After a restart the training starts afresh. {reason}")
        return False
    if trainer.args.save_only_model:
        _warnings.once(
            "only model",
            "A restarted job needs the optimizer's state, so under --checkpoint_every or --max_restarts the "
            "checkpoints hold it in spite of save_only_model=True. Set save_total_limit to bound their room.",
        )
    return True


def _commits_later(trainer: Any) -> bool:
    """Some of DeepSpeed's checkpoint engines go on writing after the save, into the folder that they were given."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    config = plugin.deepspeed_config if plugin is not None else {}
    writer = config.get("checkpoint", {}).get("writer") or {}
    if not (writer.get("decoupled") or any(config.get(key, {}).get("enabled") for key in ("nebula", "datastates"))):
        return False
    _warnings.once(
        "engine",
        "Saving crash-safe checkpoints and restarting from them is off, because DeepSpeed's config chooses an engine "
        "that writes in the background. Remove that choice, and launch with --checkpoint_every instead.",
    )
    return True


@contextmanager
def _added(trainer: Any, callback: Any) -> Iterator[None]:
    trainer.add_callback(callback)
    try:
        yield
    finally:
        if callback in trainer.callback_handler.callbacks:
            trainer.remove_callback(callback)


def _save_checkpoint(save: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if _commits_later(trainer):
        return save(trainer, *args, **kwargs)
    with ExitStack() as stack:
        saver = next((each for each in reversed(active) if each.trainer is trainer), None)
        saver = saver or stack.enter_context(Saver(trainer, is_training=False).installed())
        return saver.stage(partial(save, trainer), *args, **kwargs)


def _rotate(rotate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return active[-1].rotate(rotate, *args, **kwargs) if active else rotate(*args, **kwargs)


def _save_state(save_to_json: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    for saver in active:
        saver.name_best()
    save_to_json(*args, **kwargs)


def _create_accelerator(create: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer's Accelerator knows too little of the run to save it."""
    with patch_environment(**{str(CHECKPOINT_EVERY.env): ""}):
        return create(trainer, *args, **kwargs)


def _save_model(original: Callable[..., Any], trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    announce_save(trainer, output_dir or trainer.args.output_dir)
    return original(trainer, output_dir, *args, **kwargs)


PATCHES = [
    Patch(Trainer, "save_model", _save_model, ("output_dir",)),
    Patch(Trainer, "train", _train, ("resume_from_checkpoint", "trial", "ignore_keys_for_eval")),
    Patch(Trainer, "create_accelerator_and_postprocess", _create_accelerator),
    Patch(Trainer, private.SAVE_CHECKPOINT, _save_checkpoint, ("model", "trial")),
    Patch(Trainer, private.ROTATE)
    if hasattr(Trainer, private.ROTATE)
    else Patch(trainer_utils, "rotate_checkpoints", _rotate, ("output_dir",)),
    Patch(Trainer, private.OUTPUT_DIR, parameters=("trial",)),
    Patch(Trainer, private.PUSH, parameters=("checkpoint_folder",)),
    Patch(Trainer, private.AFTER_STEP, parameters=("tr_loss", "grad_norm", "model", "trial", "epoch")),
    Patch(Trainer, private.LOAD_RANDOM_STATE, parameters=("checkpoint",)),
    Patch(Trainer, private.LOAD_BEST_MODEL),
    Patch(Trainer, private.EVALUATORS[0]),
    Patch(Trainer, "get_batch_samples"),
    Patch(TrainerState, "save_to_json", _save_state),
    Patch(CallbackHandler, "on_save", parameters=("args", "state", "control")),
]
