"""What the doctor finds, and how it is printed."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


class Verdict(enum.Enum):
    FAILS = "fails"
    DIFFERS = "differs"
    UNREAD = "not checked"


@dataclass(frozen=True)
class Finding:
    """One use of `accelerate`. In a notebook, `line` counts within `cell`."""

    path: Path
    line: int
    verdict: Verdict
    message: str
    cell: int | None = None

    def __str__(self) -> str:
        place = f"{self.path}:{self.line}" if self.cell is None else f"{self.path}:cell {self.cell}:{self.line}"
        text = f"{place}: {self.verdict.value}: {self.message}"
        # A file's name or text must not move the terminal's cursor.
        return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

    def to_dict(self) -> dict[str, object]:
        return vars(self) | {"path": str(self.path), "verdict": self.verdict.value}


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(set(findings), key=lambda each: (each.path, each.cell or 0, each.line, each.message))


def summary(findings: list[Finding], files: int) -> str:
    failures, differences, unread = (sum(each.verdict is verdict for each in findings) for verdict in Verdict)
    text = f"Read {_counted(files, 'file')}: {_counted(failures, 'failure')}, {_counted(differences, 'difference')}."
    return text + (f" Could not check {_counted(unread, 'file')}." if unread else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
