"""Trainer under `paceline check`: it saves and reports nothing, and tells the check which advice applies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from transformers import trainer as trainer_module
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from paceline._internal.core.transformers_private import saving as private
from paceline._internal.integrations.transformers import global_batch
from paceline._internal.integrations.transformers.global_batch import refusals
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.loop.callbacks.check_recorder import is_recording, record_trainer


def is_wanted(trainer: Any) -> bool:
    return is_recording()


def attach(trainer: Any) -> None:
    if is_recording():
        # On the object, so that nothing which a subclass or another feature does around a save runs either.
        saving = (private.SAVE_CHECKPOINT, "save_model", "save_state", "save_metrics", "push_to_hub")
        vars(trainer).update(dict.fromkeys(saving, _nothing))
        trainer.add_callback(_Advice(trainer))


class _Advice(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, loader = self._trainer, kwargs["train_dataloader"]
        if args.process_index == 0:
            refusal = global_batch.misfit() or refusals.of_trainer(trainer) or refusals.of_loader(loader)
            record_trainer(args.per_device_train_batch_size * args.gradient_accumulation_steps, refusal)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = False  # Other callbacks would look for the checkpoint in `on_save`.

    on_epoch_end = on_step_end


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _unless_checking(instead: Callable[[], Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return instead() if is_recording() else original(*args, **kwargs)


PATCHES = [
    Patch(Trainer, private.SAVE_CHECKPOINT),
    Patch(Trainer, "init_hf_repo", functools.partial(_unless_checking, _nothing)),
    Patch(trainer_module, "get_reporting_integration_callbacks", functools.partial(_unless_checking, list)),
]
