"""From flags and a config file to a checked `Job`."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paceline._internal.core.config_file import ConfigFile, find_config
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.legacy_config_keys import MEGATRON_SECTION
from paceline._internal.core.resources import cpu_quotas, usable_cores
from paceline._internal.core.settings import (
    Given,
    Resolved,
    Setting,
    all_settings,
    conflict,
    export,
    nodes,
    platforms,
)
from paceline._internal.core.settings import launching as launch
from paceline._internal.core.settings.fp8 import choose_fp8
from paceline._internal.core.settings.sharding import SHARD_OPTIMIZER, USE_DEEPSPEED, USE_FSDP
from paceline._internal.core.settings.stalls import END_ON_STALL, STALL_TIMEOUT
from paceline._internal.core.settings.training import (
    CPU,
    GLOBAL_BATCH_SIZE,
    GRADIENT_ACCUMULATION_STEPS,
    MIXED_PRECISION,
)
from paceline._internal.launch import hardware
from paceline._internal.launch.allocator import allocator_environment
from paceline._internal.launch.job import Job
from paceline._internal.launch.megatron import matching_layout
from paceline._internal.launch.mpirun import under_mpirun
from paceline._internal.launch.rendezvous_config import node_range, plan_rendezvous
from paceline._internal.launch.tpu.planning import plan_tpu
from paceline._internal.runtime.environments.detect import Task, detect_task

STARTUP_FOLDER = Path(__file__).parent / "startup"
_IMPLIED_BY_TYPE = {"MULTI_CPU": CPU, "FSDP": USE_FSDP, "DEEPSPEED": USE_DEEPSPEED, "XLA": platforms.TPU}
_REFUSED_TYPES = {"MEGATRON_LM": platforms.NO_MEGATRON, "MODEL_PARALLEL": platforms.NO_MODEL_PARALLEL}


def plan_job(flags: Mapping[str, Any], script: str, script_arguments: Sequence[str]) -> Job:
    """`flags` holds settings by name. Raises if they cannot be carried out here."""
    config = find_config(launch.CONFIG_FILE.resolve(flags=flags).value)
    file = config.settings if config else {}
    job = Job({setting: setting.resolve(flags=flags, file=file) for setting in all_settings()})
    if config is not None:
        _apply_config(job, config, flags)
    if job.is_remote:
        return job
    job.command = [*_program(job, script), *script_arguments]
    hostfile = job[nodes.MPIRUN_HOSTFILE]
    task = None if hostfile.value or str(flags.get(nodes.NUM_MACHINES.name)) == "1" else detect_task()
    if task is not None and task.is_alone:
        _take_nodes_from(job, task, flags)
    if hostfile.value or (task is not None and not task.is_alone):
        _leave_to_scheduler(job, task, flags)
    else:
        lay_out(job)
    paths = [str(STARTUP_FOLDER), os.environ.get("PYTHONPATH")]
    job.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if hostfile.value:
        job.command = under_mpirun(job.settings, job.command, job.environment)
    return job


def lay_out(job: Job) -> None:
    """Settle the nodes, this node's processes and their environment."""
    uses_xla = plan_tpu(job)
    job.rendezvous = plan_rendezvous(job.settings)
    devices = None if uses_xla else _select_devices(job)
    job.processes = _count_processes(job, devices)
    _export(job, job.processes, is_on_cpu=not uses_xla and (devices == 0 or _is_known_to_use_cpu(job)))
    if job.is_single_process and detect_task() is not None:
        job.environment["WORLD_SIZE"] = "1"  # Each of the scheduler's tasks is a job of its own.


def refuse_unsupported(config: ConfigFile, flags: Mapping[str, Any] | None = None) -> None:
    """Raise if the file asks for an engine that Paceline does not drive."""
    kind = launch.DISTRIBUTED_TYPE.resolve(flags=flags, file=config.settings)
    if MEGATRON_SECTION in config.content:
        processes = launch.NUM_PROCESSES.resolve(flags=flags, file=config.settings).value
        raise UnsupportedError(
            f"{kind if kind.value == 'MEGATRON_LM' else f'{MEGATRON_SECTION} (from {config.path})'} is not supported, "
            "because Paceline does not drive Megatron-LM. Its ParallelismConfig takes that place. "
            + matching_layout(config.content[MEGATRON_SECTION], processes)
        )
    if kind.value in _REFUSED_TYPES:
        raise UnsupportedError(f"{kind} is not supported. {_REFUSED_TYPES[str(kind.value)]}")


def _apply_config(job: Job, config: ConfigFile, flags: Mapping[str, Any]) -> None:
    refuse_unsupported(config, flags)
    kind = job[launch.DISTRIBUTED_TYPE]
    job.notes += config.notes
    if config.retired:
        job.notes.append(f"{', '.join(config.retired)} in {config.path} has no effect. Run `paceline config update`.")
    if flags.get(launch.MULTI_GPU.name) and _is_from_file(job[CPU], config.settings):
        job.override(CPU, False, job[launch.MULTI_GPU].source)
    # A flag that chooses a strategy replaces the file's choice.
    rivals = [launch.MULTI_GPU] if kind.value == "MULTI_CPU" else [launch.MULTI_GPU, USE_FSDP, USE_DEEPSPEED]
    is_replaced = any(job[each].value for each in [*rivals, CPU if kind.value == "XLA" else platforms.TPU])
    implied = _IMPLIED_BY_TYPE.get(str(kind.value))
    if implied is not None and not is_replaced:
        job.override(implied, True, kind.source)
    count = job[launch.NUM_PROCESSES]
    if kind.value == "NO" and not is_replaced and flags.get(count.setting.name) is None:
        if (count.value or 1) > 1:
            job.notes.append(f"{kind} means one process, whatever {count} says. Write MULTI_GPU or MULTI_CPU for more.")
        if job[nodes.NUM_MACHINES].value == 1:
            job.override(launch.NUM_PROCESSES, 1, kind.source)


def _is_from_file(resolved: Resolved[Any], file: Mapping[str, Given]) -> bool:
    return resolved.setting.key in file and file[resolved.setting.key].source == resolved.source


def _take_nodes_from(job: Job, task: Task, flags: Mapping[str, Any]) -> None:
    """The scheduler runs one launcher per node. Its word counts above a config file's, and below a flag's."""
    count, planned = job[launch.NUM_PROCESSES], node_range(job[nodes.NUM_MACHINES].value)[1]
    found: dict[Setting[Any], Any] = {
        nodes.NUM_MACHINES: task.size,
        nodes.MACHINE_RANK: task.rank,
        nodes.MAIN_PROCESS_IP: task.address,
        nodes.MAIN_PROCESS_PORT: job[nodes.MAIN_PROCESS_PORT].value or task.port,
    }
    if count.value and flags.get(nodes.NUM_MACHINES.name) is None and count.value % planned == 0:
        found[launch.NUM_PROCESSES] = count.value // planned * task.size
    for setting, value in found.items():
        if flags.get(setting.name) is None and value not in (None, job[setting].value):
            job.override(setting, value, f"from {task.starter}")


def _leave_to_scheduler(job: Job, task: Task | None, flags: Mapping[str, Any]) -> None:
    """Each process is one of the scheduler's tasks, so the launcher only hands the settings on."""
    job.started_by = task.starter if task else "mpirun"
    for setting in (launch.MAX_RESTARTS, launch.LOG_DIR, launch.TEE):
        if job.settings[setting].value:
            cause = f"{job.started_by} starting each process itself"
            raise conflict(job.settings[setting], cause, "Drop it, or run one `paceline launch` per node.")
    count = job[launch.NUM_PROCESSES]
    if task is not None:
        if flags.get(count.setting.name) is not None and count.value != task.size:
            fix = "Drop it, or start one task per node, as with --ntasks-per-node=1."
            raise conflict(count, f"the {task.size} tasks of {task.starter}", fix)
        job.override(launch.NUM_PROCESSES, task.size, f"from {task.starter}")
        for setting, variable in (nodes.MAIN_PROCESS_IP, "MASTER_ADDR"), (nodes.MAIN_PROCESS_PORT, "MASTER_PORT"):
            if flags.get(setting.name):
                job.environment[variable] = str(job.settings[setting].value)
    if job[launch.GPU_IDS].value != "all":
        _select_devices(job)
    _export(job, task.local_size if task else 1, _is_known_to_use_cpu(job))


def _program(job: Job, script: str) -> list[str]:
    if job[launch.MODULE].value and job[launch.NO_PYTHON].value:
        raise conflict(job[launch.MODULE], job[launch.NO_PYTHON], "A module needs Python: drop one of them.")
    if job[launch.NO_PYTHON].value:
        program = shutil.which(script) or shutil.which(os.path.join(".", script))
        if program is None:
            raise SettingError(f"There is no executable program {script}. Check its path and its permissions.")
        return [program]
    if job[launch.MODULE].value:
        return [sys.executable, "-u", "-m", script]
    if not os.path.exists(script):
        raise SettingError(f"There is no script {script} in {os.getcwd()}. Check the path, or pass -m for a module.")
    return [sys.executable, "-u", script]


def _select_devices(job: Job) -> int | None:
    """How many accelerators the processes will see. None if it does not matter, which spares loading torch."""
    gpu_ids = job[launch.GPU_IDS]
    if job[CPU].value:
        if job[launch.MULTI_GPU].value:
            raise conflict(job[CPU], job[launch.MULTI_GPU], "Keep one of them.")
        return None
    if gpu_ids.value == "all":
        is_single_process = job[launch.NUM_PROCESSES].value == 1 and _demand_for_accelerators(job) is None
        return None if is_single_process else hardware.find_accelerators()[1]
    job.environment |= hardware.choose_devices(gpu_ids, *hardware.find_accelerators())
    return len(gpu_ids.value.split(","))


def _demand_for_accelerators(job: Job) -> Resolved[Any] | None:
    if job[launch.MULTI_GPU].value:
        return job[launch.MULTI_GPU]
    kind = job[launch.DISTRIBUTED_TYPE]
    is_multi = str(kind.value).startswith("MULTI_") and kind.value != "MULTI_CPU"
    return kind if is_multi and job[launch.NUM_PROCESSES].value != 1 else None


def _count_processes(job: Job, devices: int | None) -> int:
    wanted, demand = job[launch.NUM_PROCESSES], _demand_for_accelerators(job)
    if wanted.value and wanted.value % job.rendezvous.max_nodes:
        fix = "num_processes counts the processes of all nodes together, so make it a multiple."
        raise conflict(wanted, job[nodes.NUM_MACHINES], fix)
    count = wanted.value // job.rendezvous.max_nodes if wanted.value else devices or 1
    if devices is not None and demand is not None and devices * job.rendezvous.max_nodes < 2:
        raise SettingError(
            f"{demand} needs several accelerators, and this node offers {devices}. "
            "Pass --cpu, or choose another set-up with `paceline config`."
        )
    if devices and count > devices:
        raise SettingError(
            f"{wanted} puts {count} processes on the {devices} accelerators of this node. Lower it, or pass --cpu."
        )
    return count


def _is_known_to_use_cpu(job: Job) -> bool:
    return job[CPU].value or hardware.is_cpu_build()


def _export(job: Job, local_world_size: int, is_on_cpu: bool) -> None:
    """`local_world_size` is the number of processes that share this node's cores."""
    if job[GLOBAL_BATCH_SIZE].value and job[GRADIENT_ACCUMULATION_STEPS].value > 1:
        raise conflict(job[GRADIENT_ACCUMULATION_STEPS], job[GLOBAL_BATCH_SIZE], "Keep one of them.")
    if job[USE_FSDP].value and job[USE_DEEPSPEED].value:
        raise conflict(job[USE_FSDP], job[USE_DEEPSPEED], "Keep one of them.")
    for engine in (USE_FSDP, USE_DEEPSPEED):
        if job[SHARD_OPTIMIZER].value and job[engine].value:
            raise conflict(job[SHARD_OPTIMIZER], job[engine], "Keep one of them: both shard the optimizer's state.")
    if job[END_ON_STALL].value and not job[STALL_TIMEOUT].value:
        raise conflict(job[END_ON_STALL], job[STALL_TIMEOUT], "A timeout of 0 turns the watchdog off.")
    job.settings[MIXED_PRECISION] = choose_fp8(job.settings).mode
    has_quota = any(cpu_quotas(Path("/")))
    if not job[launch.NUM_CPU_THREADS_PER_PROCESS].value and (local_world_size > 1 or has_quota):
        cores = usable_cores()
        job.override(
            launch.NUM_CPU_THREADS_PER_PROCESS,
            max(1, cores // local_world_size),
            f"{cores} cores, split between the processes",
        )
    job.environment |= export(job.settings.values()) | allocator_environment(job[launch.CPU_ALLOCATOR], is_on_cpu)
