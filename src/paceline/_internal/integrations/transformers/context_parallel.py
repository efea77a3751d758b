"""Trainer's evaluation loss when a sequence is split over ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers.trainer import Trainer

from paceline._internal.integrations.transformers.patches import Patch


def is_wanted(trainer: Any) -> bool:
    layout = trainer.accelerator.parallelism_config
    return layout is not None and bool(layout.cp_enabled)


def _join_losses(predict: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Each rank has the loss of its part, and `gather_for_metrics` takes one value for each shard of the data."""
    result = predict(trainer, *args, **kwargs)
    if not is_wanted(trainer) or result[0] is None:
        return result
    group = trainer.accelerator._strategy.mesh.group("cp")
    return group.all_reduce(result[0].clone()) / group.size, *result[1:]


PATCHES = [Patch(Trainer, "prediction_step", _join_losses, ("model", "inputs"))]
