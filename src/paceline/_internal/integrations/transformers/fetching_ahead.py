"""Trainer fetches all batches of a step before it trains on the first, and `gather(with_grad=True)` must know that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers.trainer import Trainer

from paceline._internal.integrations.transformers.patches import Patch


def is_wanted(trainer: Any) -> bool:
    return bool(trainer.args.gradient_accumulation_steps > 1)


def _create_accelerator(create: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    result = create(trainer, *args, **kwargs)
    # Under a global batch size, Paceline fetches them one by one.
    trainer.accelerator._loop.fetches_whole_steps = trainer.accelerator.global_batch_size is None
    return result


PATCHES = [Patch(Trainer, "create_accelerator_and_postprocess", _create_accelerator)]
