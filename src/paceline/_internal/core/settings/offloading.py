"""Settings of offloaded models."""

from __future__ import annotations

from paceline._internal.core.settings.parsers import boolean, number
from paceline._internal.core.settings.setting import Setting

OFFLOAD_PREFETCH = Setting(
    "offload_prefetch",
    boolean,
    True,
    "false stops an offloaded model from fetching its next layer while one computes.",
    topic="Big models",
    env="PACELINE_OFFLOAD_PREFETCH",
)
PINNED_MEMORY_FRACTION = Setting(
    "pinned_memory_fraction",
    number(0, 1),
    0.5,
    "The part of a node's RAM that its ranks together may pin, for offloaded weights and background saves.",
    topic="Big models",
    env="PACELINE_PINNED_MEMORY_FRACTION",
)
