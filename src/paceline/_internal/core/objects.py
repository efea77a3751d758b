"""Small helpers for plain Python objects."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any


def get_pretty_name(obj: Any) -> str:
    """The name of a class, a function or a module, or else of the object's class.

    Args:
        obj: Any object.
    """
    return str(getattr(obj, "__qualname__", None) or getattr(obj, "__name__", None) or type(obj).__qualname__)


def recursive_getattr(obj: Any, attr: str) -> Any:
    """`getattr` that follows dots.

    Args:
        obj: Where to start.
        attr: A path such as `encoder.layers.0`.
    """
    return operator.attrgetter(attr)(obj)


def merge_dicts(source: Mapping[Any, Any], destination: dict[Any, Any]) -> dict[Any, Any]:
    """Update a dict and the dicts in it, in place, and return it.

    Args:
        source: The values that win.
        destination: The dict to update.
    """
    for key, value in source.items():
        destination[key] = merge_dicts(value, destination.get(key, {})) if isinstance(value, dict) else value
    return destination


def convert_bytes(size: float) -> str:
    """A size as text, such as `1.47 KB`. Each unit is 1,024 of the one before.

    Args:
        size: A number of bytes.
    """
    units = ["bytes", "KB", "MB", "GB", "TB", "PB"]
    while size >= 1024 and len(units) > 1:
        size, units = size / 1024, units[1:]
    return f"{round(size, 2)} {units[0]}"


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a function on the ranks that must not run it.

    Args:
        *args: Any arguments.
        **kwargs: Any keyword arguments.
    """
