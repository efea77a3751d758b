"""Settings of `optimize`."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from paceline._internal.core.settings.parsers import boolean, text
from paceline._internal.core.settings.setting import Setting

NAMES = ("chunked_loss", "tf32", "channels_last", "compile", "cuda_graphs")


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
