"""Two faults of transformers 4.46 that later releases have mended."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import transformers
from packaging.version import Version
from transformers.trainer import Trainer

from paceline._internal.checkpoint.serialization import allowing_numpy
from paceline._internal.core.transformers_private.saving import LOAD_RANDOM_STATE
from paceline._internal.integrations.transformers.patches import Patch

_IS_INSTALLED = Version(transformers.__version__).release[:2] == (4, 46)


def attach(trainer: Any) -> None:
    if _IS_INSTALLED:
        accelerator = trainer.accelerator
        accelerator.no_sync = partial(_unless_a_step_follows, trainer, accelerator.no_sync)


def _unless_a_step_follows(trainer: Any, no_sync: Any, model: Any) -> AbstractContextManager[Any]:
    """Trainer counts batches from the run's start for its steps, but from the epoch's start for `no_sync`.

    After an epoch that does not divide into steps, it would step on gradients that were never averaged.
    """
    return nullcontext() if trainer.is_in_train and trainer.accelerator.sync_gradients else no_sync(model)


def _load_numpys_state_too(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It predates `weights_only=True` as torch's default, under which it cannot read its own file."""
    with allowing_numpy():
        load(*args, **kwargs)


PATCHES = [Patch(Trainer, LOAD_RANDOM_STATE, _load_numpys_state_too)] if _IS_INSTALLED else []
