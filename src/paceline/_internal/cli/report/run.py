"""Reading a run's record, which may hold several attempts, and lines that a kill has torn."""

from __future__ import annotations

import json
import math
from array import array
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline._internal.core.errors import SettingError
from paceline._internal.core.run_record import RECORD_FILE

Numbers = NDArray[np.float64]
_FIELDS = (
    *("step", "time", "loss", "samples_per_second", "tokens_per_second"),
    *("step_seconds", "data_wait_fraction", "peak_memory_bytes", "mfu"),
)
_LAST_MOMENT = 32e9  # In the year 2984.


class Event(NamedTuple):
    kind: str  # start, restart, save, stall or warning
    step: int
    time: float
    text: str


def find_record(place: str) -> Path:
    path = Path(place).expanduser()
    if "://" in place:
        raise SettingError(f"{place} is a URL, and a run keeps its record only in a folder on a disk.")
    if not path.exists():
        raise SettingError(f"{path} does not exist. Give the run's project_dir, or Trainer's output_dir.")
    if path.is_file() or (path := path / RECORD_FILE).is_file():
        return path
    nearby = [*path.parent.glob(f"*/{RECORD_FILE}"), *path.resolve().parent.parent.glob(RECORD_FILE)]
    advice = "Launch the run with --report_every 10, and with --project_dir unless it uses Trainer."
    raise SettingError(f"{path.parent} has no {RECORD_FILE}. " + (f"Try {nearby[0].parent}." if nearby else advice))


class Run:
    """The reports are kept in flat arrays, since there may be a million.

    Attributes:
        kept: The numbers of the reports whose steps no restart has repeated, in the order of their steps.
        repeated: The numbers of the others, a list for each restart.
        unread: How many lines were damaged.
    """

    def __init__(self, file: Path) -> None:
        self.events: list[Event] = []
        self.kept: list[int] = []
        self.repeated: list[list[int]] = []
        self.unread, self.processes, self.device = 0, 0, ""
        self._values, self._steps, self._failed = array("d"), array("q"), array("b")
        self._times, self._ends = array("f"), array("q", [0])
        try:
            with open(file, "rb") as lines:
                for line in filter(bytes.strip, lines):
                    try:
                        self._add(json.loads(line.decode("utf-8-sig")))
                    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                        self.unread += 1
        except OSError as error:
            raise SettingError(f"Cannot read {file}: {error.strerror}.") from None
        if not self._steps and not self.events:
            cause = "is no record of Paceline's, or is no longer in UTF-8" if self.unread else "is empty"
            raise SettingError(f"{file} {cause}. A run with --report_every writes a line of JSON to it at each report.")

    def column(self, name: str, reports: list[int] | None = None) -> Numbers:
        """NaN where a report has no such value, or none that is finite."""
        values: Numbers = np.frombuffer(self._values).reshape(-1, len(_FIELDS))[:, _FIELDS.index(name)]
        return values[self.kept if reports is None else reports]

    def failed_steps(self) -> Numbers:
        """Those whose reports have a loss that is NaN or infinite."""
        return self.column("step")[np.frombuffer(self._failed, np.bool_)[self.kept]]

    def rank_seconds(self, reports: NDArray[np.int64]) -> Numbers:
        """The mean seconds of data and of compute, by rank, over those of the reports with the last one's ranks."""
        ends, times = np.frombuffer(self._ends, np.int64), np.frombuffer(self._times, np.float32)
        sizes = ends[reports + 1] - ends[reports]
        size = int(sizes[sizes > 0][-1]) if sizes.any() else 0
        rows = times[ends[reports[sizes == size], None] + np.arange(size)]
        means: Numbers = np.nansum(rows, 0, np.float64) / np.maximum(np.isfinite(rows).sum(0), 1) / 1000
        return means.reshape(2, size // 2)

    def _add(self, entry: dict[str, Any]) -> None:
        kind, step, time = entry["kind"], int(entry["step"]), float(entry["time"])
        if not (0 <= step < 2**53 and 0 <= time < _LAST_MOMENT):
            raise ValueError
        if kind == "report":
            self._add_report(entry, step)
        elif kind == "start":
            processes, device = int(entry["processes"]), str(entry["device"])
            text = f"{processes:,} process{'es' * (processes != 1)} on {device}"
            if reached := self._forget_after(step):
                text += f". Steps {step + 1:,} to {reached:,} are run again."
            self.events.append(Event("restart" if self.processes else kind, step, time, text))
            self.processes, self.device = processes, device
        elif kind in ("save", "stall", "warning"):
            self.events.append(Event(kind, step, time, str(entry["place" if kind == "save" else "text"])))

    def _add_report(self, entry: dict[str, Any], step: int) -> None:
        values = [_finite(entry.get(name)) for name in _FIELDS]
        data, compute = entry.get("data_ms", []), entry.get("compute_ms", [])
        if len(data) != len(compute):
            raise ValueError
        times = array("f", map(_finite, data + compute) if None in data else data + compute)
        self._forget_after(step - 1)  # The line of a restart may have been lost.
        self.kept.append(len(self._steps))
        self._steps.append(step)
        self._values.extend(values)
        self._failed.append(entry.get("loss") is not None and math.isnan(values[2]))
        self._times.extend(times)
        self._ends.append(len(self._times))

    def _forget_after(self, step: int) -> int:
        """Returns the last step that had been reached, if it is a later one."""
        later = []
        while self.kept and self._steps[self.kept[-1]] > step:
            later.append(self.kept.pop())
        if later:
            self.repeated.append(later[::-1])
        return self._steps[later[0]] if later else 0


def _finite(value: Any) -> float:
    number = math.nan if value is None else float(value)
    return number if abs(number) < 1e100 else math.nan
