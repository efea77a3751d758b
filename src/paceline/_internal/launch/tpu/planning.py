"""Laying a job out on the TPU that this node is a part of."""

from __future__ import annotations

import sys
from typing import Any

from paceline._internal.core.errors import SettingError, UnsupportedError, UsageError
from paceline._internal.core.settings import Setting, conflict, nodes, platforms
from paceline._internal.core.settings import launching as launch
from paceline._internal.core.settings.sharding import USE_DEEPSPEED, USE_FSDP
from paceline._internal.core.settings.training import CPU
from paceline._internal.launch.job import Job
from paceline._internal.runtime.environments import tpu as tpu_host


def plan_tpu(job: Job) -> bool:
    """Whether the job uses XLA. If so, this settles its nodes, its number of processes and its command."""
    tpu = job[platforms.TPU]
    if not tpu.is_given and not job[CPU].value and not job[launch.MULTI_GPU].value and tpu_host.has_tpu():
        job.override(platforms.TPU, True, "this node has a TPU")
        tpu = job[platforms.TPU]
    if not tpu.value:
        return False
    refuse_contradictions(job)
    if tpu_host.runtime_kind(tpu) == "TPU":
        _take_layout(job, tpu_host.survey())
    if (job[launch.NUM_PROCESSES].value or 1) > 1 and tpu_host.is_running():
        raise UsageError(
            "This process has used the XLA device, so the job's processes cannot have it. Restart the kernel, and "
            "make the Accelerator and every XLA tensor inside the launched function."
        )
    function = job[platforms.MAIN_TRAINING_FUNCTION]
    if job[launch.NO_PYTHON].value:
        if function.value not in (None, "main"):  # Accelerate writes `main` into every file.
            raise conflict(function, job[launch.NO_PYTHON], "A function needs Python: drop one of them.")
    elif job.command:
        target = job.command[job.command.index("-u") + 1 :]
        job.command = [
            sys.executable,
            "-u",
            "-m",
            "paceline._internal.launch.tpu.worker",
            function.value or "",
            *target,
        ]
    return True


def refuse_contradictions(job: Job) -> None:
    rivals: tuple[Setting[Any], ...] = (CPU, launch.MULTI_GPU, USE_FSDP, USE_DEEPSPEED)
    for rival in rivals:
        if job[rival].value:
            raise conflict(job[rival], "training on a TPU", "Keep one of them.")
    if job[platforms.DOWNCAST_BF16].value:
        raise UnsupportedError(f"{job[platforms.DOWNCAST_BF16]} is not supported. {platforms.NO_DOWNCAST}")


def _take_layout(job: Job, found: tpu_host.Slice) -> None:
    wanted, chips = job[launch.NUM_PROCESSES], found.chips_per_host * len(found.hosts)
    if not chips:
        raise SettingError(f"{job[platforms.TPU]} needs a TPU, and this node has no TPU chip.")
    if wanted.value == 1:
        return
    if found.devices_per_chip > 1:
        raise UnsupportedError(
            "TPU v2 and v3 drive a chip's two cores from threads of one process, and Paceline needs a process for "
            "each device. Use a v4 or later, or one core with --num_processes 1."
        )
    if wanted.value not in (None, chips):
        raise conflict(wanted, f"the {chips} chips of this TPU", "XLA uses one chip or all, so leave it out.")
    layout: dict[Setting[Any], Any] = {launch.NUM_PROCESSES: chips, nodes.NUM_MACHINES: len(found.hosts)}
    layout |= {nodes.MACHINE_RANK: found.own_host, nodes.MAIN_PROCESS_IP: found.hosts[0]}
    for setting, value in (layout | {nodes.RDZV_BACKEND: "static"}).items():
        job.override(setting, value, "from the TPU")
