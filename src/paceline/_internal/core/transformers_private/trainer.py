"""The methods of `Trainer` that Paceline extends, and how `TrainingArguments` reads a command line."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from paceline._internal.core.errors import UnsupportedError

# `(trainer, **overrides)` returns the keyword arguments of the Accelerator.
BUILD_ACCELERATOR_ARGS = "_build_accelerator_args"
# `(trainer, model, ...)` runs before `prepare`. Releases without the method above assign `ddp_handler` in it.
WRAP_MODEL = "_wrap_model"
# `(trainer, output_dir)` runs on every rank, and writes on the saving ones.
SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"
# `(trainer, checkpoint)` runs on every rank once the model is prepared. Without a checkpoint it gets None.
LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"
# `(trainer, output_dir, state_dict)` writes the model for `from_pretrained`.
SAVE_WEIGHTS = "_save"
_EXTENSIONS = "_paceline_extensions"


def extend_method(kind: type, name: str, extension: Callable[..., Any]) -> None:
    """From now on, the method calls `extension(original, self, ...)`. Doing this again changes nothing."""
    original = getattr(kind, name, None)
    if original is None:
        raise UnsupportedError(
            f"This transformers has no {kind.__name__}.{name}, which Paceline extends for this feature. "
            "Run: pip install --upgrade transformers"
        )
    done = getattr(original, _EXTENSIONS, ())
    if extension in done:
        return

    @functools.wraps(original)
    def extended(*args: Any, **kwargs: Any) -> Any:
        return extension(original, *args, **kwargs)

    vars(extended)[_EXTENSIONS] = (*done, extension)
    setattr(kind, name, extended)


def convert_command_line_values(values: dict[str, Any]) -> dict[str, Any]:
    """Turn text such as "false" and "2" into booleans and numbers, as transformers does for its own JSON arguments."""
    from transformers.training_args import _convert_str_dict

    converted: dict[str, Any] = _convert_str_dict(values)
    return converted
