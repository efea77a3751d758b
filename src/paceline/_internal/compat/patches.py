"""Whether assigning over one of Accelerate's functions, classes or methods changes what Paceline does."""

from __future__ import annotations

from paceline._internal.compat import left_out
from paceline._internal.runtime.uncalled_methods import UNCALLED_METHODS, never_called, warn_once

# Paceline looks these up in the public module each time.
_HONOURED = {"big_modeling.check_device_map"}


def why_ineffective(target: str, is_callable: bool) -> str | None:
    """The warning for an assignment, or None if it does what it does under Accelerate.

    Args:
        target: A dotted path, such as `accelerate.utils.gather` or `accelerate.Accelerator._prepare_cp`.
        is_callable: Whether the path gives a function or a class before the assignment.
    """
    owner, _, name = target.rpartition(".")
    last = owner.rpartition(".")[2]
    if last[:1].isupper():
        return never_called(target) if f"{last}.{name}" in UNCALLED_METHODS else None
    # Accelerate's top level calls nothing either.
    if "." not in owner or target.partition(".")[2] in _HONOURED:
        return None
    is_theirs = is_callable or name in left_out.NAMES or name in left_out.PRIVATE_FUNCTIONS
    return never_called(target) if is_theirs else None


def check_assignment(module: str, name: str, is_callable: bool) -> None:
    """Warns once for a name, in however many modules it is replaced."""
    if message := why_ineffective(f"accelerate.{module.partition('.')[2]}".rstrip(".") + f".{name}", is_callable):
        warn_once(name, message)
