"""Paceline's exceptions and its warning."""

from paceline._internal.core.errors import (
    CollectiveError,
    MissingPackageError,
    PacelineError,
    PacelineWarning,
    SettingError,
    UnsupportedError,
    UsageError,
)

__all__ = [
    "CollectiveError",
    "MissingPackageError",
    "PacelineError",
    "PacelineWarning",
    "SettingError",
    "UnsupportedError",
    "UsageError",
]
