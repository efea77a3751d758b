"""One progress bar for a load, which appears only if the load takes long."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from paceline._internal.runtime import process

QUIET_SECONDS = 2.0


@contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the bytes done since its last call."""
    due, done = time.monotonic() + QUIET_SECONDS, 0
    bar: Any = None

    def advance(count: int) -> None:
        nonlocal bar, done
        done += count
        if bar is None and done < total_bytes and time.monotonic() >= due and process.rank_info().local_rank == 0:
            bar = stack.enter_context(_bar())
            bar.add_task(label, total=total_bytes)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    with ExitStack() as stack:
        yield advance


def _bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False)
