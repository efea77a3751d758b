"""Settings of the drop-in for `accelerate`."""

from __future__ import annotations

import re
from typing import Any

from paceline._internal.core.settings.parsers import text
from paceline._internal.core.settings.setting import Setting


def _release(value: Any) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+", text(value)):  # With two parts, YAML would read 1.10 as 1.1.
        raise ValueError("a version of three numbers, such as 1.15.0")
    return text(value)


DROPIN_VERSION: Setting[str | None] = Setting(
    "dropin_version",
    _release,
    None,
    "The version that `accelerate` reports, for programs that refuse a newer one. Default: that of the interface.",
    "Processes",
    env="PACELINE_DROPIN_VERSION",
)
