"""transformers' Trainer asks for the optimizer's state on the saving process only, so the others must be brought in."""

from __future__ import annotations

import functools
import sys
from typing import Any

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.optim.zero1.sharded_optimizer import sharded_state_of

_SAVE = "_save_optimizer_and_scheduler"  # Every process calls this.


def gather_before_trainer_saves() -> None:
    """Extends Trainer if the script has imported it. Nothing changes for an optimizer that is not divided."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if kind is None:
        return
    save = getattr(kind, _SAVE, None)
    if save is None:
        raise UnsupportedError(
            f"This transformers has no Trainer.{_SAVE}, so Trainer could not save a divided optimizer. Remove "
            "shard_optimizer, or use another release of transformers."
        )
    if hasattr(save, "gathers_shares"):
        return

    @functools.wraps(save)
    def gather_and_save(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        share = sharded_state_of(trainer.optimizer)
        if share is None:
            return save(trainer, *args, **kwargs)
        share.gather(trainer.args.should_save)
        try:
            return save(trainer, *args, **kwargs)
        finally:
            share.forget_gathered()

    vars(gather_and_save)["gathers_shares"] = True
    setattr(kind, _SAVE, gather_and_save)
