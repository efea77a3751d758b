"""The training arguments that `global_batch_size` decides."""

from __future__ import annotations

from typing import Any

from paceline._internal.core.settings import Resolved
from paceline._internal.core.transformers_private import batches as private
from paceline._internal.integrations.transformers.global_batch.refusals import classes_from
from paceline._internal.runtime.process import warn


def take_over(args: Any, setting: Resolved[Any]) -> None:
    """Doing this again changes nothing, unless the script has changed the arguments since."""
    options = args.accelerator_config.gradient_accumulation_kwargs or {}
    own = max(args.gradient_accumulation_steps, options.pop("num_steps", 1))
    samples = own * args.per_device_train_batch_size * args.world_size
    if own > 1 and samples != setting.value:
        warn(
            f"{setting} replaces gradient_accumulation_steps={own}, with which an optimizer step would have had "
            f"{samples} samples. Remove one of the two."
        )
    args.gradient_accumulation_steps = 1
    # Each batch's loss is to be its own mean. The batches of all ranks are weighted together in `backward`.
    args.average_tokens_across_devices = False
    if args.deepspeed_plugin is not None:
        config = args.deepspeed_plugin.deepspeed_config
        config["gradient_accumulation_steps"] = 1
        config.pop("train_batch_size", None)
    if classes_from("sentence_transformers", type(args)) and not args.dataloader_drop_last:
        warn(
            "sentence-transformers drops a loader's short last batch on several ranks, so with "
            f"{setting} it is dropped on one rank too. Set dataloader_drop_last=True to say so."
        )
        args.dataloader_drop_last = True


def use_one_device(trainer: Any) -> None:
    """`nn.DataParallel` would multiply the batch size by the number of GPUs."""
    gpus = trainer.args.n_gpu
    if gpus > 1:
        warn(
            f"With {trainer.accelerator.setting}, a process trains on one GPU, and this one sees {gpus}. "
            f"To use them all, launch with --num_processes {gpus}."
        )
        private.use_one_device(trainer)


def fit_batch_size(trainer: Any, samples: int) -> None:
    """`auto_find_batch_size` may come to any size, and a step is made of whole batches."""
    if trainer.args.auto_find_batch_size:
        sizes = range(private.train_batch_size(trainer), 0, -1)
        private.set_train_batch_size(trainer, next(size for size in sizes if samples % size == 0))
