"""Logging from several processes."""

from paceline._internal.runtime.logging_and_tqdm import MultiProcessAdapter, get_logger
from paceline._internal.runtime.verbosity import (
    get_verbosity,
    set_verbosity,
    set_verbosity_debug,
    set_verbosity_error,
    set_verbosity_info,
    set_verbosity_warning,
)

__all__ = [
    "MultiProcessAdapter",
    "get_logger",
    "get_verbosity",
    "set_verbosity",
    "set_verbosity_debug",
    "set_verbosity_error",
    "set_verbosity_info",
    "set_verbosity_warning",
]
