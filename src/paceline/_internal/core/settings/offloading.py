"""Settings of offloaded models."""

from __future__ import annotations

from paceline._internal.core.settings.parsers import boolean
from paceline._internal.core.settings.setting import Setting

OFFLOAD_PREFETCH = Setting(
    "offload_prefetch",
    boolean,
    True,
    "false stops an offloaded model from fetching its next layer while one computes.",
    topic="Big models",
    env="PACELINE_OFFLOAD_PREFETCH",
)
