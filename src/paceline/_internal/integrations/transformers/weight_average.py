"""A `WeightAverage` is in Trainer's checkpoints, and `WeightAverageCallback` evaluates it and ends with it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from transformers.trainer import Trainer

from paceline._internal.checkpoint import dcp
from paceline._internal.checkpoint.awaiting_averages import AwaitingAverages
from paceline._internal.checkpoint.trainer_format.files import TrainerFiles
from paceline._internal.core.errors import UsageError
from paceline._internal.core.transformers_private import saving as private
from paceline._internal.core.transformers_private.trainer import LOAD_OPTIMIZER
from paceline._internal.integrations.transformers.average_callback import WeightAverageCallback
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.loop.callbacks.weight_average import (
    WeightAverage,
    averages_of,
    trained_weights,
)
from paceline._internal.runtime import process

_SAVED = re.compile(r"callback_(\w+?)(?:_(\d+))?(?:\.bin)?")


def is_wanted(trainer: Any) -> bool:
    return bool(_callbacks(trainer) or averages_of(trainer.accelerator._loop))


def _callbacks(trainer: Any) -> list[WeightAverageCallback]:
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, WeightAverageCallback)]


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    callbacks = _callbacks(trainer)
    if not callbacks:
        return train(trainer, *args, **kwargs)
    if len(callbacks) > 1:
        raise UsageError(
            "A model can end with one average only, so pass one WeightAverageCallback. Add further averages with "
            "trainer.accelerator.add_callback(WeightAverage(trainer.model, decay))."
        )
    (callback,) = callbacks
    callback._trainer, callback.average, callback._is_loaded = trainer, None, False
    try:
        result = train(trainer, *args, **kwargs)
        if callback.average is not None:
            callback.average.copy_to_model()
        return result
    finally:
        callback._stop()
        callback._trainer = None


def _evaluate(evaluate: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    average = next((each.average for each in _callbacks(trainer) if each._trainer is trainer), None)
    with nullcontext() if average is None else average.applied():
        return evaluate(trainer, *args, **kwargs)


def _files(folder: str, name: str) -> TrainerFiles:
    kind, _, index = name.rpartition("_")
    return TrainerFiles(folder, f"callback_{kind}", int(index), "state")


def _save(save: Callable[..., Any], trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    loop = trainer.accelerator._loop
    with trained_weights(loop):
        result = save(trainer, model, trial, *args, **kwargs)
    for name, average in averages_of(loop).items():
        folder = os.path.join(
            getattr(trainer, private.OUTPUT_DIR)(trial=trial), f"checkpoint-{trainer.state.global_step}"
        )
        state = loop.strategy.state.get_object_state(average)
        _files(folder, name).save(state, is_whole=not dcp.is_sharded(state), use_dcp=True)
    return result


def _load_averages(trainer: Any, checkpoint: str) -> None:
    loop, world = trainer.accelerator._loop, process.current().world
    listed = world.broadcast_object(os.listdir(checkpoint) if world.rank == 0 else [])
    saved = {f"{match[1]}_{match[2] or 0}" for each in listed if (match := _SAVED.fullmatch(each))}

    def load(name: str, average: WeightAverage) -> None:
        loop.strategy.state.set_object_state(average, _files(checkpoint, name).open(), beside_shards=True)

    for name, average in averages_of(loop).items():
        if name in saved:
            load(name, average)
        else:
            process.warn(f"{checkpoint} has no WeightAverage, so the average starts at that checkpoint's weights.")
            average.restart()
    unused = {name for name in saved - averages_of(loop).keys() if name.startswith("WeightAverage_")}
    AwaitingAverages(loop, unused, load, checkpoint)


def _resume(load: Callable[..., Any], trainer: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(trainer, checkpoint, *args, **kwargs)
    if checkpoint is not None:
        for callback in _callbacks(trainer):
            if callback._trainer is trainer:
                callback._start()
                callback._is_loaded = True
        _load_averages(trainer, os.fspath(checkpoint))
    return result


def _load_best(load: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(trainer, *args, **kwargs)
    if averages_of(trainer.accelerator._loop):
        _load_averages(trainer, trainer.state.best_model_checkpoint)
    return result


PATCHES = [
    Patch(Trainer, "train", _train),
    Patch(Trainer, private.EVALUATORS[0], _evaluate),
    Patch(Trainer, private.SAVE_CHECKPOINT, _save, ("model", "trial")),
    Patch(Trainer, private.OUTPUT_DIR, parameters=("trial",)),
    Patch(Trainer, LOAD_OPTIMIZER, _resume, ("checkpoint",)),
    Patch(Trainer, private.LOAD_BEST_MODEL, _load_best),
]
