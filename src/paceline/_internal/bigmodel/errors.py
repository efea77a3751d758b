"""The error for weights that cannot be loaded."""

from __future__ import annotations

from collections.abc import Iterable

from paceline._internal.core.errors import PacelineError


class WeightsError(PacelineError, ValueError, RuntimeError):
    """A file of weights is damaged or does not suit the model. torch and Accelerate raise either base for this."""


def listing(names: Iterable[str], limit: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
