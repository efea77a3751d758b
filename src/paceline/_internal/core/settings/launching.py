"""Settings that the launcher reads."""

from __future__ import annotations

import re
from typing import Any

from paceline._internal.core.enums import ComputeEnvironment, DistributedType, SageMakerDistributedType
from paceline._internal.core.settings.parsers import boolean, choice, device_ids, integer, number, text
from paceline._internal.core.settings.setting import Setting

_HARDWARE, _PROCESSES, _OUTPUT = "Hardware", "Processes", "Output"


def _streams(value: Any) -> str:
    if not re.fullmatch(r"[0-3]|\d:[0-3](,\d:[0-3])*", text(value)):
        raise ValueError("0 (nothing), 1 (stdout), 2 (stderr), 3 (both), or one per local rank, as in 0:3,1:2")
    return text(value)


CONFIG_FILE: Setting[str | None] = Setting(
    "config_file", text, None, "A YAML or JSON file of settings. Default: default_config.yaml, if any.", _PROCESSES
)
DRY_RUN = Setting(
    "dry_run", boolean, False, "Show the settings, their sources and the command, and stop.", _PROCESSES, switch=True
)
MODULE = Setting("module", boolean, False, "Run a module, as python -m.", _PROCESSES, switch=True, aliases=("-m",))
NO_PYTHON = Setting("no_python", boolean, False, "Run a program that is not Python.", _PROCESSES, switch=True)
MAX_RESTARTS = Setting("max_restarts", integer(0), 0, "How often to restart after a failure. Default: 0.", _PROCESSES)
GRACE_PERIOD = Setting(
    "grace_period", number(0), 120.0, "Seconds that processes get to end after a signal. Default: 120.", _PROCESSES
)
MONITOR_INTERVAL = Setting("monitor_interval", number(0.001), 0.1, "Seconds between checks of workers.", _PROCESSES)

NUM_PROCESSES: Setting[int | None] = Setting(
    "num_processes", integer(1), None, "How many, on all nodes together. Default: one per accelerator.", _HARDWARE
)
MULTI_GPU = Setting("multi_gpu", boolean, False, "Insist on several accelerators.", _HARDWARE, switch=True)
GPU_IDS = Setting("gpu_ids", device_ids, "all", "The accelerators to use on this node, such as 0,1.", _HARDWARE)
NUM_CPU_THREADS_PER_PROCESS: Setting[int | None] = Setting(
    "num_cpu_threads_per_process",
    integer(1),
    None,
    "Default: the cores divided by the processes.",
    _HARDWARE,
    env="OMP_NUM_THREADS",
)
ENABLE_CPU_AFFINITY = Setting(
    "enable_cpu_affinity",
    boolean,
    False,
    "Bind each process to the cores nearest its GPU, or on a CPU to its part of them.",
    _HARDWARE,
    env="ACCELERATE_CPU_AFFINITY",
    switch=True,
)
CPU_ALLOCATOR = Setting(
    "cpu_allocator",
    choice("huge_pages", "keep_freed", "system"),
    "huge_pages",
    "How glibc gets memory: huge_pages, keep_freed or system. Default: huge_pages for a job on the CPU.",
    _HARDWARE,
)

QUIET = Setting(
    "quiet", boolean, False, "Print no notes, only why the job ended.", _OUTPUT, switch=True, aliases=("-q",)
)
LOG_DIR: Setting[str | None] = Setting("log_dir", text, None, "Also write each process's output here.", _OUTPUT)
TEE: Setting[str | None] = Setting(
    "tee", _streams, None, "Log and label 1 (stdout), 2 (stderr) or 3 (both).", _OUTPUT, aliases=("-t",)
)
ROLE = Setting("role", text, "default", "The processes' label in --tee, and their ROLE_NAME.", _OUTPUT)

DISTRIBUTED_TYPE: Setting[str | None] = Setting(
    "distributed_type",
    choice(*DistributedType.__members__ | SageMakerDistributedType.__members__),
    None,
    "How the work is spread.",
    flag=False,
)
COMPUTE_ENVIRONMENT = Setting(
    "compute_environment", choice(*ComputeEnvironment.__members__), "LOCAL_MACHINE", "Where the job runs.", flag=False
)

# These describe one command, so a config file cannot hold them.
FLAGS_ONLY: tuple[Setting[Any], ...] = (CONFIG_FILE, DRY_RUN)
