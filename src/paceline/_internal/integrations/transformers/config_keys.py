"""`TrainingArguments` reads the added keys of `accelerator_config`, and settles the precision."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers.training_args import TrainingArguments

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings.sharding import USE_DEEPSPEED
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.core.transformers_private import trainer as private
from paceline._internal.integrations.transformers.config import ADDED_KEYS, AcceleratorConfig
from paceline._internal.integrations.transformers.patches import Patch, runs_on_paceline
from paceline._internal.integrations.transformers.precision import config_of, precision_of


def _read_added_keys(post_init: Callable[[Any], None], args: Any) -> None:
    content = _content_of(args.accelerator_config)
    if any(key in content for key in ADDED_KEYS):
        args.accelerator_config = AcceleratorConfig.from_dict(content)
    if runs_on_paceline() and (args.deepspeed or USE_DEEPSPEED.resolve().value):
        # transformers fills and checks DeepSpeed's precision by these two.
        mode = precision_of(args)
        if mode == "fp8" or mode == config_of(args).precision():
            args.fp16, args.bf16 = mode == "fp16", mode in ("bf16", "fp8")
    launched = MIXED_PRECISION.resolve().value if runs_on_paceline() else None
    post_init(args)
    if launched == "fp8":  # transformers 4 writes its own choice over the launcher's, and `bf16` is no objection.
        os.environ[str(MIXED_PRECISION.env)] = launched
    if runs_on_paceline():
        args.mixed_precision = precision_of(args)


def _content_of(config: Any) -> Mapping[str, Any]:
    if isinstance(config, (str, os.PathLike)):
        try:
            if str(config).startswith("{"):  # From a command line, where "false" is to mean false.
                config = private.convert_command_line_values(json.loads(str(config)))
            else:
                config = json.loads(Path(config).read_bytes())
        except (ValueError, RecursionError) as error:
            raise SettingError(f"accelerator_config {config} is not valid JSON: {error}.") from None
    return config if isinstance(config, Mapping) else {}


PATCHES = [Patch(TrainingArguments, "__post_init__", _read_added_keys)]
