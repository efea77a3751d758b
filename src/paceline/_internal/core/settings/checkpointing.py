"""Settings of checkpoints."""

from __future__ import annotations

import contextlib
import re
from datetime import timedelta
from typing import Any

from paceline._internal.core.settings.parsers import boolean, choice, integer, text
from paceline._internal.core.settings.setting import Setting

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PART = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*")


def seconds_in(duration: str) -> float | None:
    """Of a time such as `30m`, `1h 30m` or `1.5 hours`. None for any other text."""
    parts, rest = _PART.findall(duration.lower()), _PART.sub("", duration.lower())
    is_time = parts and not rest and all(unit in _SECONDS for _, unit in parts)
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts) if is_time else None


def _steps_or_time(value: Any) -> int | str:
    given = f"{value.total_seconds():f}s" if isinstance(value, timedelta) else text(value)
    if seconds_in(given):
        return given
    with contextlib.suppress(ValueError):
        return integer(1)(given)
    raise ValueError("a whole number of at least 1, which counts steps, or a time with its unit, such as 30m or 1h30m")


CHECKPOINT_EVERY: Setting[int | str | None] = Setting(
    "checkpoint_every",
    _steps_or_time,
    None,
    "Save under project_dir, or Trainer's output_dir, after every so many optimizer steps or so much time, such as "
    "500 or 30m, and on SIGTERM or SIGUSR1.",
    env="PACELINE_CHECKPOINT_EVERY",
)
PROJECT_DIR: Setting[str | None] = Setting(
    "project_dir",
    text,
    None,
    "The folder, or URL, for checkpoints and local logs, if the script gives its Accelerator none.",
    env="PACELINE_PROJECT_DIR",
)
KEEP_BEST: Setting[int | None] = Setting(
    "keep_best",
    integer(1),
    None,
    "Beside the newest checkpoints, keep this many with the best metric of save_state, or of Trainer's evaluation.",
    env="PACELINE_KEEP_BEST",
)
SAVE_TRAINABLE_ONLY: Setting[bool] = Setting(
    "save_trainable_only",
    boolean,
    False,
    "Leave out of checkpoints the frozen weights that the script builds again, such as the base model under LoRA.",
    env="PACELINE_SAVE_TRAINABLE_ONLY",
    switch=True,
)
BEST_MODE: Setting[str] = Setting(
    "best_mode", choice("min", "max"), "min", "Whether the best metric is the min or the max.", env="PACELINE_BEST_MODE"
)
