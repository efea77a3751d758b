"""Trainer under `pp_size`. It takes each rank for one with data of its own, and versions correct that differently."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from paceline._internal.core.transformers_private import batches as private
from paceline._internal.core.transformers_private.trainer import SAVE_WEIGHTS
from paceline._internal.integrations.transformers.overrides import replaced
from paceline._internal.integrations.transformers.patches import Patch

_AVERAGES = "average_tokens_across_devices"


def is_wanted(trainer: Any) -> bool:
    layout = trainer.accelerator.parallelism_config
    return layout is not None and bool(layout.pp_enabled)


def _recount(trainer: Any, batches: list[Any], items: Any) -> Any:
    """The count that makes the average of the data-parallel ranks' losses the mean over all their labels."""
    if items is None or not is_wanted(trainer):
        return items
    first = int(private.knows_loss_shifts_labels(trainer))
    labels = [each["shift_labels"] if "shift_labels" in each else each["labels"][..., first:] for each in batches]
    total = torch.stack([each.ne(-100).sum() for each in labels]).sum().to(trainer.args.device)
    group = trainer.accelerator._strategy.data_group
    return group.all_reduce(total) / group.size if getattr(trainer.args, _AVERAGES, False) else total


def _count_items(count: Callable[..., Any], trainer: Any, batch_samples: Any, *args: Any, **kwargs: Any) -> Any:
    return _recount(trainer, batch_samples, count(trainer, batch_samples, *args, **kwargs))


def _fetch_and_count(fetch: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    batches, items = fetch(trainer, *args, **kwargs)
    return batches, _recount(trainer, batches, items)


def _leave_loss_unscaled(compute: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_wanted(trainer):
        return compute(trainer, *args, **kwargs)
    with replaced(trainer.args, _AVERAGES, False):
        return compute(trainer, *args, **kwargs)


def _count_samples_once(count: Callable[..., int], trainer: Any, *args: Any, **kwargs: Any) -> int:
    stages = trainer.accelerator.parallelism_config.pp_size if is_wanted(trainer) else 1
    return count(trainer, *args, **kwargs) // stages


class _TokensOnce(TrainerCallback):  # type: ignore[misc]
    """Trainer adds up the input tokens of all ranks, of which `copies` have the same batch."""

    def __init__(self, copies: int) -> None:
        self._copies, self._seen = copies, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._seen = state.num_input_tokens_seen

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._seen += (state.num_input_tokens_seen - self._seen) // self._copies
        state.num_input_tokens_seen = self._seen

    on_substep_end = on_step_end


def _count_tokens_once(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    counts = trainer.args.include_num_input_tokens_seen not in (False, "no")
    if not (counts and is_wanted(trainer)) or trainer.accelerator.global_batch_size:
        return train(trainer, *args, **kwargs)
    accelerator, callbacks = trainer.accelerator, trainer.callback_handler.callbacks
    # First, since the other callbacks read the count.
    callbacks.insert(0, callback := _TokensOnce(accelerator.num_processes // accelerator._strategy.data_group.size))
    try:
        return train(trainer, *args, **kwargs)
    finally:
        if callback in trainer.callback_handler.callbacks:
            trainer.remove_callback(callback)


def _save_all_stages(save: Callable[..., Any], trainer: Any, output_dir: Any = None, state_dict: Any = None) -> Any:
    """Under a `parallelism_config`, transformers 4.57 has every rank write the weights that it has."""
    if is_wanted(trainer):
        state_dict = trainer.accelerator.get_state_dict(trainer.model) if state_dict is None else state_dict
        if not trainer.args.should_save:
            return None
    return save(trainer, output_dir, state_dict=state_dict)


PATCHES = [
    Patch(Trainer, private.COUNT_ITEMS, _count_items, ("batch_samples",))
    if hasattr(Trainer, private.COUNT_ITEMS)
    else Patch(Trainer, "get_batch_samples", _fetch_and_count),
    Patch(Trainer, "train", _count_tokens_once),
    Patch(Trainer, "compute_loss", _leave_loss_unscaled),
    Patch(Trainer, SAVE_WEIGHTS, _save_all_stages, ("output_dir", "state_dict")),
    *[Patch(Trainer, "get_total_train_batch_size", _count_samples_once)]
    * hasattr(Trainer, "get_total_train_batch_size"),
]
