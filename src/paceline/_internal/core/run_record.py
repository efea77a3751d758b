"""The file in which a run records its reports and its events, one JSON object to a line."""

from __future__ import annotations

import json
import math
import os
import time
from pathlib import Path
from typing import Any

RECORD_FILE = "paceline-metrics.jsonl"


def append_entry(file: Path, kind: str, step: int, **fields: Any) -> None:
    """One write to the file's end, so that a kill can tear only the last line, and two ranks' lines never mix."""
    entry = {"kind": kind, "step": step, "time": round(time.time(), 3)}
    # JSON has no NaN, and `float` reads these words back.
    entry |= {key: str(v) if isinstance(v, float) and not math.isfinite(v) else v for key, v in fields.items()}
    line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "a+b", buffering=0) as stream:
        if stream.seek(0, os.SEEK_END):
            stream.seek(-1, os.SEEK_END)
            line = line if stream.read(1) == b"\n" else b"\n" + line
        stream.write(line)
