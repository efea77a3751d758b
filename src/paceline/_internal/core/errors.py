"""Paceline's exceptions. Each message gives the cause and the fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class PacelineError(Exception):
    """Base class. The command line prints these without a traceback."""


class SettingError(PacelineError, ValueError):
    """A setting or an argument has a bad value, or contradicts another."""


class UsageError(PacelineError, RuntimeError):
    """Calls were made in an order or a combination that cannot give a right result."""


class UnsupportedError(PacelineError, NotImplementedError):
    """The request is valid, but Paceline cannot carry it out here."""


class MissingPackageError(PacelineError, ImportError):
    """An optional package is needed and is not installed."""


class CollectiveError(PacelineError, RuntimeError):
    """The ranks made different collective calls, or passed inputs that do not match."""


class PacelineWarning(UserWarning):
    """The run goes on, but probably not as intended."""


class CannotPadNestedTensorWarning(PacelineWarning):
    """`pad_across_processes` has left one of torch's nested tensors as it was."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
