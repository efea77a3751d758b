"""A second `train()` under DeepSpeed, in the releases that leave its new optimizer unprepared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import transformers
from packaging.version import Version
from transformers.trainer import Trainer

from paceline._internal.core.transformers_private import trainer as private
from paceline._internal.integrations.transformers.patches import Patch
from paceline._internal.optim.optimizer import AcceleratedOptimizer


def is_wanted(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled)


def _load(load: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """That optimizer belongs to no engine, and would train nothing. Preparing it raises the error with the fix."""
    if trainer.is_deepspeed_enabled and not isinstance(trainer.optimizer, AcceleratedOptimizer):
        trainer.optimizer = trainer.accelerator.prepare_optimizer(trainer.optimizer)
    return load(trainer, *args, **kwargs)


_IS_OLD = Version(transformers.__version__).release[:2] < (4, 57)
PATCHES = [Patch(Trainer, private.LOAD_OPTIMIZER, _load)] if _IS_OLD else []
