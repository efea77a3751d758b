"""Settings of the watchdog."""

from __future__ import annotations

import os

from paceline._internal.core.settings.parsers import boolean, number
from paceline._internal.core.settings.setting import Setting

STALL_TIMEOUT = Setting(
    "stall_timeout",
    number(0),
    60.0,
    "Say where every rank is when some have waited this many seconds. Default: 60. 0 turns the watchdog off.",
    "Stuck jobs",
    env="PACELINE_STALL_TIMEOUT",
)
END_ON_STALL = Setting(
    "end_on_stall",
    boolean,
    False,
    "End the job after that report, so that --max_restarts can restart it.",
    "Stuck jobs",
    env="PACELINE_END_ON_STALL",
    switch=True,
)


def recorder_variables() -> dict[str, str]:
    """Turn on torch's flight recorder, through which the watchdog sees DDP and FSDP. torch 2.9 leaves it off."""
    is_chosen = "TORCH_FR_BUFFER_SIZE" in os.environ or "TORCH_NCCL_TRACE_BUFFER_SIZE" in os.environ
    return {"TORCH_FR_BUFFER_SIZE": "2000"} if STALL_TIMEOUT.resolve().value and not is_chosen else {}
