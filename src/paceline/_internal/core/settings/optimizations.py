"""Settings of `optimize`."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from paceline._internal.core.settings.parsers import boolean, text
from paceline._internal.core.settings.setting import Setting
from paceline._internal.core.sizes import convert_file_size_to_int

NAMES = ("chunked_loss", "memory_budget", "tf32", "channels_last", "compile", "cuda_graphs")


def _names(value: Any) -> tuple[str, ...]:
    with contextlib.suppress(ValueError):
        return NAMES if boolean(value) else ()
    items = value if isinstance(value, (list, tuple, set, frozenset)) else re.split(r"[\s,\[\]\"']+", text(value))
    given = {text(item).lower().replace("-", "_") for item in items} - {""}
    if unknown := sorted(given.difference(NAMES)):
        raise ValueError(f"true, false, or some of {', '.join(NAMES)}, which {unknown[0]} is not among")
    return tuple(name for name in NAMES if name in given)


OPTIMIZE: Setting[tuple[str, ...]] = Setting(
    "optimize",
    _names,
    (),
    f"Apply the optimisations that check out on this model and device. --optimize=a,b picks among {', '.join(NAMES)}.",
    env="PACELINE_OPTIMIZE",
    switch=True,
    may_have_value=True,
)


def bytes_of_budget(budget: str, capacity: int) -> int:
    if budget.endswith("B"):
        return convert_file_size_to_int(budget)
    return int(float(budget.removesuffix("%")) / 100 * capacity)


def _budget(value: Any) -> str:
    """A percentage, or a size with its unit. Nobody means bits by `20gb`."""
    given = "".join(text(value).upper().split())
    with contextlib.suppress(ValueError, OverflowError):
        if given.endswith(tuple("BKMGT")):
            size = given.removesuffix("B").replace("I", "i") + "B"
            if convert_file_size_to_int(size):
                return size
        elif 0 < (percent := float(given[:-1]) if given.endswith("%") else float(given) * 100) <= 100:
            return f"{percent:g}%"
        elif not given.endswith("%") and float(given) >= 2**20:  # A smaller number is gigabytes or a percentage.
            return f"{int(float(given))}B"
    raise ValueError("a share of the device, such as 0.8 or 80%, or a size with its unit, such as 20GB")


MEMORY_BUDGET: Setting[str | None] = Setting(
    "memory_budget",
    _budget,
    None,
    "Recompute as many blocks as it takes to fit into this share of the device, such as 0.8, or size, such as 20GB.",
    env="PACELINE_MEMORY_BUDGET",
)
