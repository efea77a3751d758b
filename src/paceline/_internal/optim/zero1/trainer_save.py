"""transformers' Trainer asks for the optimizer's state on the saving rank only, so the others must be brought in."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from paceline._internal.core.transformers_private.trainer import SAVE_OPTIMIZER, extend_method
from paceline._internal.optim.zero1.sharded_optimizer import sharded_state_of


def gather_before_trainer_saves() -> None:
    """Extends Trainer if the script has imported it. Nothing changes for an optimizer that is not sharded."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if kind is not None:
        extend_method(kind, SAVE_OPTIMIZER, _gather_and_save)


def _gather_and_save(save: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    sharded = sharded_state_of(trainer.optimizer)
    if sharded is None:
        return save(trainer, *args, **kwargs)
    sharded.gather(trainer.args.should_save)
    try:
        return save(trainer, *args, **kwargs)
    finally:
        sharded.forget_gathered()
