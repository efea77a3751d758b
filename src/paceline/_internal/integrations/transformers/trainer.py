"""Trainer passes the added keys of `accelerator_config` on to its Accelerator. A run without them is unchanged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers.trainer import Trainer

from paceline._internal.core.errors import UsageError
from paceline._internal.core.transformers_private import trainer as private
from paceline._internal.integrations.transformers.config import ADDED_KEYS
from paceline._internal.integrations.transformers.patches import Patch, runs_on_paceline
from paceline._internal.integrations.transformers.precision import config_of, precision_arguments


def is_wanted(trainer: Any) -> bool:
    return any(getattr(config_of(trainer.args), key) for key in ADDED_KEYS)


def _pass_added_options(build: Callable[..., dict[str, Any]], trainer: Any, **kwargs: Any) -> dict[str, Any]:
    arguments = build(trainer, **kwargs)
    if not is_wanted(trainer):
        return arguments
    if not runs_on_paceline():
        raise UsageError(
            "This accelerator_config needs Trainer to run on Paceline, but transformers has imported Accelerate. "
            "Start the script with `paceline launch`, or call paceline.install() before any other import."
        )
    from_subclass = {key: kwargs[key] for key in ("mixed_precision", "fp8_config") if key in kwargs}
    return arguments | precision_arguments(trainer.args, arguments.get("kwargs_handlers") or ()) | from_subclass


PATCHES = [Patch(Trainer, private.BUILD_ACCELERATOR_ARGS, _pass_added_options)]
