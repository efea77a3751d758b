"""The files of a checkpoint, for code that has its own `save_state`."""

from paceline._internal.checkpoint.plain_files import (
    load_accelerator_state,
    load_custom_state,
    save_accelerator_state,
    save_custom_state,
)

__all__ = ["load_accelerator_state", "load_custom_state", "save_accelerator_state", "save_custom_state"]
