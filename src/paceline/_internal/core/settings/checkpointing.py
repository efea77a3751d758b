"""Settings of checkpoints."""

from __future__ import annotations

from paceline._internal.core.settings.parsers import integer
from paceline._internal.core.settings.setting import Setting

CHECKPOINT_EVERY: Setting[int | None] = Setting(
    "checkpoint_every",
    integer(1),
    None,
    "Save under the script's project_dir after every so many optimizer steps, and on SIGTERM or SIGUSR1.",
    env="PACELINE_CHECKPOINT_EVERY",
)
