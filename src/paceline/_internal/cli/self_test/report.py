"""What the checks are called, how ranks tell the launcher their results, and how those are shown."""

from __future__ import annotations

import json
import platform
import sys
from dataclasses import dataclass, field
from typing import Any

from paceline import __version__
from paceline._internal.cli.system import package_versions

START, EXIT = "start", "exit"
TITLES = {
    "collectives": "gather, reduce, broadcast and pad",
    "objects": "collectives on objects",
    "loader": "a sharded loader gives every sample once",
    "training": "training steps match plain PyTorch",
    "bf16": "bf16 training matches torch.autocast",
    "fp16": "fp16 training matches torch.autocast, and skips a step that overflows",
    "resume": "a saved and resumed run matches an unbroken one",
    "sharding": "FSDP matches an unsharded model",
    "sharded_resume": "a saved and resumed FSDP run matches an unbroken one",
    "offloading": "an offloaded model matches one that is on the device",
    "all_reduce": "all-reduce bandwidth",
    "host_to_device": "host-to-device bandwidth",
}
OK, FAILED, SKIPPED, NOT_APPLICABLE, NOT_RUN = "ok", "failed", "skipped", "not applicable", "not run"
RUNNING = "running"
# Results travel on standard output, which reaches the launcher from any node, also through mpirun.
_MARK = "paceline-test-result:"


class CheckError(Exception):
    """A wrong result. Its text goes into a report that users send in, so it must name no host or path."""


@dataclass
class Result:
    """The outcome of one check. `detail` is for people, and `measured` has the numbers by name."""

    name: str
    status: str
    detail: str = ""
    measured: dict[str, Any] = field(default_factory=dict)

    def send(self) -> None:
        sys.stdout.write(f"{_MARK}{json.dumps(vars(self))}\n")  # One write, since the ranks use one pipe.
        sys.stdout.flush()

    @classmethod
    def found_in(cls, line: str) -> Result | None:
        try:
            return cls(**json.loads(line.partition(_MARK)[2]))
        except ValueError:
            return None

    def __str__(self) -> str:
        status = self.status.upper() if self.status == FAILED else self.status
        title = {START: "the ranks start", EXIT: "the ranks exit cleanly", **TITLES}[self.name]
        return f"[{status}] {title}" + (f": {self.detail}" if self.detail else "")


class Report:
    """The results so far, over one or more launches."""

    def __init__(self, names: list[str], as_json: bool) -> None:
        self._names, self._as_json = [START, *names], as_json
        self._results: dict[str, Result] = {}
        self._running: str | None = None

    @property
    def remaining(self) -> list[str]:
        return [name for name in self._names if name not in self._results]

    @property
    def passed(self) -> bool:
        return not self.remaining and all(each.status != FAILED for each in self._results.values())

    @property
    def has_started(self) -> bool:
        return START in self._results and self._results[START].status == OK

    def add(self, result: Result) -> str | None:
        """Keep a check's first result. Returns a line to show."""
        if result.status == RUNNING:
            self._running = result.name
        elif result.name not in self._results:
            self._results[result.name] = result
            return None if self._as_json else str(result)
        return None

    def add_exit(self, detail: str) -> str | None:
        """The job has ended badly. Blame the check that was running. Returns a line to show."""
        name, self._running = self._running or START, None
        known = self._results.get(name)
        if known is not None and known.status == FAILED:
            known.detail += f", and {detail}"
            return None
        return self.add(Result(name if known is None else EXIT, FAILED, detail))

    def conclusion(self) -> str:
        not_run = [Result(name, NOT_RUN) for name in self.remaining]
        if self._as_json:
            versions = {"paceline": __version__, "python": platform.python_version(), **package_versions()}
            checks = [vars(each) for each in [*self._results.values(), *not_run]]
            system = f"{platform.system()} {platform.machine()}"
            return json.dumps(
                {"passed": self.passed, "system": system, "versions": versions, "checks": checks}, indent=1
            )
        lines = [*map(str, not_run), "This set-up works." if self.passed else "Some checks failed."]
        if not_run and self.has_started:
            lines.append(f"To run the others, add their names to the command: {' '.join(self.remaining)}")
        return "\n".join(lines)
