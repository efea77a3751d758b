"""The two places where transformers is extended. Neither changes a run that uses none of the added options."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers import trainer as trainer_module

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.settings.sharding import USE_DEEPSPEED
from paceline._internal.core.transformers_private import trainer as private
from paceline._internal.integrations.transformers.config import ADDED_KEYS, AcceleratorConfig
from paceline._internal.integrations.transformers.precision import config_of, precision_arguments, precision_of


def extend_trainer() -> None:
    private.extend_method(Trainer, private.BUILD_ACCELERATOR_ARGS, _pass_added_options)
    private.extend_method(TrainingArguments, "__post_init__", _read_added_keys)


def _read_added_keys(post_init: Callable[[Any], None], args: Any) -> None:
    content = _content_of(args.accelerator_config)
    if any(key in content for key in ADDED_KEYS):
        args.accelerator_config = AcceleratorConfig.from_dict(content)
    if _runs_on_paceline() and (args.deepspeed or USE_DEEPSPEED.resolve().value):
        # transformers fills and checks DeepSpeed's precision by these two.
        mode = precision_of(args)
        if mode == "fp8" or mode == config_of(args).precision():
            args.fp16, args.bf16 = mode == "fp16", mode in ("bf16", "fp8")
    post_init(args)
    if _runs_on_paceline():
        args.mixed_precision = precision_of(args)


def _content_of(config: Any) -> Mapping[str, Any]:
    if isinstance(config, (str, os.PathLike)):
        try:
            if str(config).startswith("{"):  # From a command line, where "false" is to mean false.
                config = private.convert_command_line_values(json.loads(str(config)))
            else:
                config = json.loads(Path(config).read_bytes())
        except ValueError as error:
            raise SettingError(f"accelerator_config {config} is not valid JSON: {error}.") from None
    return config if isinstance(config, Mapping) else {}


def _pass_added_options(build: Callable[..., dict[str, Any]], trainer: Any, **kwargs: Any) -> dict[str, Any]:
    arguments = build(trainer, **kwargs)
    if not any(getattr(config_of(trainer.args), key) for key in ADDED_KEYS):
        return arguments
    if not _runs_on_paceline():
        raise UsageError(
            "This accelerator_config needs Trainer to run on Paceline, but transformers has imported Accelerate. "
            "Start the script with `paceline launch`, or call paceline.install() before any other import."
        )
    from_subclass = {key: kwargs[key] for key in ("mixed_precision", "fp8_config") if key in kwargs}
    return arguments | precision_arguments(trainer.args, arguments.get("kwargs_handlers") or ()) | from_subclass


def _runs_on_paceline() -> bool:
    return getattr(trainer_module, "Accelerator", None) is Accelerator
