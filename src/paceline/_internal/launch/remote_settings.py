"""Handing a job's settings to a launcher on another node."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from paceline._internal.core.settings import Setting, export, launching, nodes, platforms
from paceline._internal.launch.job import Job

# These describe this node or this command. The other launcher finds its own.
_LOCAL: tuple[Setting[Any], ...] = (
    *launching.FLAGS_ONLY,
    nodes.MACHINE_RANK,
    nodes.MAIN_PROCESS_IP,
    nodes.MPIRUN_HOSTFILE,
    nodes.RDZV_BACKEND,
    nodes.RDZV_CONF,
    platforms.TPU,
    platforms.TPU_USE_CLUSTER,
    platforms.NO_TPU_CLUSTER,
    platforms.TPU_NAME,
    platforms.TPU_ZONE,
    platforms.TPU_USE_SUDO,
    platforms.TPU_ENV,
)


def forward_settings(job: Job, without: Collection[Setting[Any]] = ()) -> tuple[dict[str, str], list[str]]:
    """The variables and the flags that give `paceline launch` the settings that the user has chosen."""
    variables, flags = {}, []
    for setting, resolved in job.settings.items():
        is_shells_own = setting is launching.NUM_CPU_THREADS_PER_PROCESS and "environment" in resolved.source
        if not resolved.is_given or resolved.value is None or is_shells_own or setting in (*_LOCAL, *without):
            continue
        if setting.env:
            variables[setting.env] = export([resolved])[setting.env]
        elif setting.flag and not setting.switch:
            flags.append(f"--{setting.name}={resolved.value}")
        elif setting.flag and resolved.value:
            flags.append(f"--{setting.name}")
    return variables, flags
