"""Settings of the process groups."""

from __future__ import annotations

from paceline._internal.core.settings.parsers import boolean
from paceline._internal.core.settings.setting import Setting

SEPARATE_HOST_GROUP = Setting(
    "separate_host_group",
    boolean,
    False,
    "Give CPU ranks the two process groups that a GPU job has, to rehearse one without GPUs.",
    "Stuck jobs",
    env="PACELINE_SEPARATE_HOST_GROUP",
    switch=True,
)
