"""How much Paceline itself logs."""

from __future__ import annotations

import logging

from paceline._internal.runtime.logging_and_tqdm import MultiProcessAdapter

logger = MultiProcessAdapter(logging.getLogger("paceline"))


def get_verbosity() -> int:
    """The level of the logger `paceline`."""
    return logger.getEffectiveLevel()


def set_verbosity(verbosity: int | str) -> None:
    """Set the level of the loggers `paceline` and `accelerate`, and so of those below them that have none of their own.

    Args:
        verbosity: A level such as `logging.INFO`, or its name in any case.
    """
    for name in ("paceline", "accelerate"):
        logging.getLogger(name).setLevel(verbosity.upper() if isinstance(verbosity, str) else verbosity)


def set_verbosity_debug() -> None:
    """Log everything."""
    set_verbosity(logging.DEBUG)


def set_verbosity_info() -> None:
    """Log information, warnings and errors."""
    set_verbosity(logging.INFO)


def set_verbosity_warning() -> None:
    """Log warnings and errors."""
    set_verbosity(logging.WARNING)


def set_verbosity_error() -> None:
    """Log errors only."""
    set_verbosity(logging.ERROR)
