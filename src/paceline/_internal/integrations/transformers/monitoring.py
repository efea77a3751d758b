"""`report_every` under Trainer: its step numbers and losses, its `output_dir` and its trackers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from paceline._internal.accelerator.monitoring import reporter_of, throughput_of
from paceline._internal.core.settings.monitoring import REPORT_EVERY
from paceline._internal.integrations.transformers.overrides import extended, replaced
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.loop.metrics.reporter import Reporter

_PRINTERS = ("PrinterCallback", "ProgressCallback", "NotebookProgressCallback", "RichProgressCallback")


def is_wanted(trainer: Any) -> bool:
    return bool(REPORT_EVERY.resolve().value)


class _Reports(TrainerCallback):  # type: ignore[misc]
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._reporter.begin(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._reporter.end_step(state.global_step)


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    meter, reporter = throughput_of(trainer.accelerator).meter, reporter_of(trainer.accelerator)
    if reporter is None:
        return train(trainer, *args, **kwargs)

    def training_step(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = run(*args, **kwargs)
        if isinstance(loss, torch.Tensor):  # Trainer has scaled it so that a step's losses add up to their mean.
            meter.note_loss(loss, is_part=True)
        return loss

    reporter.is_driven, reporter.folder = True, functools.partial(getattr, trainer.args, "output_dir")
    trainer.add_callback(callback := _Reports(reporter))
    try:
        with extended(trainer, "training_step", training_step), replaced(reporter, "log", _logger_of(trainer)):
            return train(trainer, *args, **kwargs)
    finally:
        if callback in trainer.callback_handler.callbacks:
            trainer.remove_callback(callback)


def _logger_of(trainer: Any) -> Callable[[dict[str, Any], int], None]:
    """`Trainer.log` would cancel Trainer's own log of this step, print a second line, and flush TRL's metrics."""

    def log(values: dict[str, Any], step: int) -> None:
        handler = trainer.callback_handler
        listeners = [each for each in handler.callbacks if type(each).__name__ not in _PRINTERS]
        with replaced(handler, "callbacks", listeners):
            handler.on_log(trainer.args, trainer.state, copy.copy(trainer.control), values)

    return log


def _evaluate(evaluate: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Building an evaluation's loader is no part of a step either."""
    throughput_of(trainer.accelerator).meter.pause()
    return evaluate(trainer, *args, **kwargs)


PATCHES = [Patch(Trainer, "train", _train), Patch(Trainer, "evaluate", _evaluate), Patch(Trainer, "training_step")]
