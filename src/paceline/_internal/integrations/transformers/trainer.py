"""Trainer passes the added keys of `accelerator_config` on to its Accelerator. A run without them is unchanged."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from transformers.trainer import Trainer

from paceline._internal.core.errors import UsageError
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.core.transformers_private import trainer as private
from paceline._internal.integrations.transformers.config import ADDED_KEYS
from paceline._internal.integrations.transformers.patches import Patch, runs_on_paceline
from paceline._internal.integrations.transformers.precision import (
    config_of,
    ddp_handler_of,
    precision_arguments,
    precision_of,
)


def is_wanted(trainer: Any) -> bool:
    return any(getattr(config_of(trainer.args), key) for key in ADDED_KEYS)


def _pass_added_options(build: Callable[..., dict[str, Any]], trainer: Any, **kwargs: Any) -> dict[str, Any]:
    return _with_added_options(trainer, build(trainer, **kwargs), kwargs)


def _pass_added_options_to_the_class(create: Callable[[Any], None], trainer: Any) -> None:
    """Older releases build the arguments and call `Accelerator` in one method."""
    module: Any = sys.modules[Trainer.__module__]
    kind = module.Accelerator

    def build(**arguments: Any) -> Any:
        if runs_on_paceline() and MIXED_PRECISION.resolve().value == "fp8":  # See config_keys.py.
            arguments.setdefault("mixed_precision", precision_of(trainer.args))
        return kind(**_with_added_options(trainer, arguments, {}))

    module.Accelerator = build
    try:
        create(trainer)
    finally:
        module.Accelerator = kind


def _keep_added_ddp_options(wrap: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    model = wrap(trainer, *args, **kwargs)
    if is_wanted(trainer):
        trainer.accelerator.ddp_handler = ddp_handler_of(trainer.args, trainer.accelerator.ddp_handler)
    return model


def _with_added_options(trainer: Any, arguments: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not is_wanted(trainer):
        return arguments
    if not runs_on_paceline():
        raise UsageError(
            "This accelerator_config needs Trainer to run on Paceline, but transformers has imported Accelerate. "
            "Start the script with `paceline launch`, or call paceline.install() before any other import."
        )
    from_subclass = {key: kwargs[key] for key in ("mixed_precision", "fp8_config") if key in kwargs}
    return arguments | precision_arguments(trainer.args, arguments.get("kwargs_handlers") or ()) | from_subclass


if hasattr(Trainer, private.BUILD_ACCELERATOR_ARGS):
    PATCHES = [Patch(Trainer, private.BUILD_ACCELERATOR_ARGS, _pass_added_options)]
else:
    PATCHES = [
        Patch(Trainer, "create_accelerator_and_postprocess", _pass_added_options_to_the_class),
        Patch(Trainer, private.WRAP_MODEL, _keep_added_ddp_options),
    ]
