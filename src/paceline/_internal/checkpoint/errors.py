"""What can go wrong with a checkpoint, and how every rank gets to hear of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from paceline._internal.core.errors import CollectiveError, PacelineError, SettingError
from paceline._internal.runtime.distributed.group import Group

T = TypeVar("T")


class CheckpointError(PacelineError, RuntimeError):
    """A checkpoint could not be saved, or does not fit the run that loads it."""


class CheckpointWriteError(CheckpointError, OSError):
    """Storage refused a write."""


class ModelMismatchError(CheckpointError, SettingError):
    """The saved weights have other names or shapes than the model's."""


class DamagedCheckpointError(CheckpointError):
    """A file of a checkpoint is missing, or is not what was saved."""


class MissingCheckpointError(CheckpointError, ValueError):
    """There is no checkpoint at that place."""


def run_on_all_ranks(group: Group, operation: str, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If it fails on one it raises on all, so that none is left waiting."""
    error: Exception | None = None
    result: Any = None
    try:
        result = work()
    except Exception as caught:
        error = caught
    report = _describe(error), result
    try:
        reports = group.all_gather_object(operation, report)
    except CollectiveError:
        if error is None or isinstance(error, CollectiveError):
            raise
        # The others were waiting inside `work`, as in a hook's wait_for_everyone. This has ended their wait.
        reports = group.all_gather_object(operation, report)
    failures = [(rank, *failure) for rank, (failure, _) in enumerate(reports) if failure is not None]
    if not failures:
        return [result for _, result in reports]
    if causes := [failure for failure in failures if failure[1] is not CollectiveError]:
        failures, error = causes, None if isinstance(error, CollectiveError) else error
    # Callers go on after damage, and they must all decide alike.
    rank, kind, message = min(failures, key=lambda failure: failure[1] is DamagedCheckpointError)
    if error is not None and isinstance(error, DamagedCheckpointError) == (kind is DamagedCheckpointError):
        raise error
    raise kind(f"On rank {rank}: {message}")


def all_ranks_succeed(group: Group, operation: str, work: Callable[[], T]) -> T:
    """Like `run_on_all_ranks`, for a result that stays on its rank."""
    results: list[T] = []
    run_on_all_ranks(group, operation, lambda: results.append(work()))
    return results[0]


def explained(work: Callable[[], T], explain: Callable[[Exception], CheckpointError]) -> T:
    """The result of `work`. An error that is not Paceline's own becomes the cause of the one that `explain` gives."""
    try:
        return work()
    except PacelineError:
        raise
    except Exception as error:
        raise explain(error) from error


def _describe(error: Exception | None) -> tuple[type[Exception], str] | None:
    """Other people's exceptions may not survive pickling, so they travel as text."""
    if error is None:
        return None
    if isinstance(error, PacelineError):
        return type(error), str(error)
    return CheckpointError, f"{type(error).__name__}: {error}"
