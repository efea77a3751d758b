"""The version of Accelerate that the drop-in claims to be."""

from __future__ import annotations

from paceline._internal.compat.paths import INTERFACE_VERSION
from paceline._internal.core.settings.dropin import DROPIN_VERSION


def reported_version() -> str:
    return DROPIN_VERSION.resolve().value or INTERFACE_VERSION
