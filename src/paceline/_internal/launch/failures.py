"""Showing one traceback when a job fails: that of the process that failed first.

The others usually fail too, in the same way or because their peer is gone. Workers import this at start-up.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType

FOLDER_VARIABLE = "PACELINE_FAILURE_FOLDER"


def report_to_launcher() -> None:
    """Called in a worker. Its own children are left to print as usual."""
    name = os.environ.pop(FOLDER_VARIABLE, None)
    if name is None:
        return
    folder, rank, worker, show = Path(name), os.environ.get("RANK", "0"), os.getpid(), sys.excepthook

    def record(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            if os.getpid() == worker:
                with (folder / rank).open("x", encoding="utf-8", errors="replace") as own:
                    own.write(f"{kind.__name__}: {error}".splitlines()[0].rstrip(": "))
                with (folder / "first").open("x") as first:
                    first.write(rank)
        except FileExistsError:
            return
        except OSError:
            pass
        show(kind, error, trace)

    sys.excepthook = record


def explain(folder: Path, exit_codes: Mapping[int, int]) -> tuple[int, str]:
    """The job's exit code, and a line about its cause. `exit_codes` has the ranks that failed by themselves."""
    errors = {int(path.name): path.read_text("utf-8", "replace") for path in folder.glob("[0-9]*")}
    first = int((folder / "first").read_text() or -1) if (folder / "first").exists() else -1
    # A process that ended without an exception is what the others tripped over, unless it aborted on losing them.
    silent = [rank for rank, code in exit_codes.items() if rank not in errors and code != -signal.SIGABRT]
    rank = silent[0] if silent else first if first in errors else next(iter(exit_codes))
    code = exit_codes.get(rank, 1)
    if rank in errors:
        return (code if code > 0 else 1), f"rank {rank} failed with {errors[rank]}"
    if code < 0:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        hint = " The system does that when memory runs out." if name == "SIGKILL" else ""
        return 128 - code, f"rank {rank} was ended by {name}.{hint}"
    return code, f"rank {rank} exited with code {code}."
