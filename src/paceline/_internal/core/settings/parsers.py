"""Readers for settings' values. Each takes a value from code, YAML or a command line."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable
from typing import Any

from paceline._internal.core.errors import suggestion

_TRUE = ("1", "true", "yes", "on", "y", "t")
_FALSE = ("0", "false", "no", "off", "n", "f")


def text(value: Any) -> str:
    if isinstance(value, (list, dict)):
        raise ValueError("a single value")
    return str(value.value if isinstance(value, enum.Enum) else value).strip()


def boolean(value: Any) -> bool:
    word = text(value).lower()
    if word not in _TRUE + _FALSE:
        raise ValueError("true or false")
    return word in _TRUE


def _as_float(value: Any) -> float:
    try:
        return float(text(value))
    except ValueError:
        return math.nan


def integer(minimum: int, maximum: int | None = None) -> Callable[[Any], int]:
    return functools.partial(_integer, minimum, maximum)  # Unlike a closure, it can be pickled with an Accelerator.


def _integer(minimum: int, maximum: int | None, value: Any) -> int:
    amount = _as_float(value)
    if not amount.is_integer() or amount < minimum or (maximum is not None and amount > maximum):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"a whole number {bounds}")
    return int(amount)


def number(minimum: float, maximum: float = math.inf) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        amount = _as_float(value)
        if not math.isfinite(amount) or not minimum <= amount <= maximum:
            bounds = f"of at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
            raise ValueError(f"a number {bounds}")
        return amount

    return parse


def choice(*choices: str) -> Callable[[Any], str]:
    """One of some words, in any letter case."""
    by_word = {word.lower(): word for word in choices}

    def parse(value: Any) -> str:
        # YAML reads a bare `no` as false.
        word = "no" if value is False else text(value).lower()
        if word not in by_word:
            nearest = suggestion(word, by_word).removeprefix(" Did you mean ").removesuffix("?")
            raise ValueError(f"one of {', '.join(choices)}" + (f" (nearest: {by_word[nearest]})" if nearest else ""))
        return by_word[word]

    return parse


def device_ids(value: Any) -> str:
    """`all`, or device numbers or identifiers joined by commas."""
    items = value if isinstance(value, (list, tuple)) else text(value).strip("[]").split(",")
    names = [text(item) for item in items]
    if [name.lower() for name in names] == ["all"]:
        return "all"
    if len(set(names)) < len(names) or not all(name.isdigit() or name.startswith(("GPU-", "MIG-")) for name in names):
        raise ValueError("all, or different device numbers such as 0,1")
    return ",".join(names)
