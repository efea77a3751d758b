"""Settings of checkpoints."""

from __future__ import annotations

from paceline._internal.core.settings.parsers import integer, text
from paceline._internal.core.settings.setting import Setting

CHECKPOINT_EVERY: Setting[int | None] = Setting(
    "checkpoint_every",
    integer(1),
    None,
    "Save under project_dir, or Trainer's output_dir, after every so many optimizer steps, and on SIGTERM or SIGUSR1.",
    env="PACELINE_CHECKPOINT_EVERY",
)
PROJECT_DIR: Setting[str | None] = Setting(
    "project_dir",
    text,
    None,
    "The folder, or URL, for checkpoints and local logs, if the script gives its Accelerator none.",
    env="PACELINE_PROJECT_DIR",
)
