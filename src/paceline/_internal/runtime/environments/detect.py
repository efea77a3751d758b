"""This process's rank and the world size, read from whatever started it."""

from __future__ import annotations

import os
import re
import zlib
from dataclasses import dataclass

from paceline._internal.core.errors import SettingError
from paceline._internal.runtime.environments import sagemaker

LOOPBACK = "127.0.0.1"

# Variables for the size, the rank, the local rank and the local size. MPI comes first: it may run inside Slurm.
MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
)
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # The batch script and salloc's shell.


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launched: bool = False


@dataclass(frozen=True)
class Task:
    """One of the several processes that `srun` or `mpirun` has started.

    Attributes:
        is_alone: Every node has exactly one task.
        address: The first task's node, if the starter tells.
        port: The same for all tasks, and unlikely to be another job's.
    """

    starter: str
    size: int
    rank: int
    local_rank: int
    local_size: int
    is_alone: bool
    address: str | None
    port: int

    def variables(self) -> dict[str, str]:
        """What torchrun would have set. Libraries read these."""
        if self.address is None:
            raise SettingError(
                f"{self.starter} does not say which node has rank 0. Give every process MASTER_ADDR, as in "
                "`mpirun -x MASTER_ADDR=first-host` or `mpiexec -genv MASTER_ADDR first-host`."
            )
        numbers = {"WORLD_SIZE": self.size, "RANK": self.rank, "MASTER_PORT": self.port}
        numbers |= {"LOCAL_WORLD_SIZE": self.local_size, "LOCAL_RANK": self.local_rank}
        return {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": self.address}


def detect_rank() -> RankInfo:
    """Read the variables that `paceline launch`, `torchrun`, `srun` or `mpirun` has set."""
    if (task := detect_task()) is not None:
        return RankInfo(task.rank, task.size, task.local_rank, launched=True)
    size, rank, local_rank = (_variable(name) for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"))
    if size is None:
        if (tasks := _variable("PMI_SIZE") or 1) > 1 and "SLURM_PTY_PORT" not in os.environ:
            raise SettingError(
                f"MPI has started {tasks} processes (PMI_SIZE), but does not tell their local ranks. Set WORLD_SIZE, "
                "RANK, LOCAL_RANK, MASTER_ADDR and MASTER_PORT for one job, or WORLD_SIZE=1 for separate ones."
            )
        return RankInfo()
    if rank is None:
        rank = local_rank
    if rank is None and size == 1:
        return RankInfo()
    if rank is None or rank >= size:
        raise SettingError(
            f"The environment has WORLD_SIZE={size} and RANK={os.environ.get('RANK', 'unset')}. Start the script "
            "with `paceline launch` or `torchrun`, or unset WORLD_SIZE to run a single process."
        )
    return RankInfo(rank, size, rank if local_rank is None else local_rank, launched=True)


def detect_local_size() -> int:
    """The number of ranks on this node."""
    task = detect_task()
    return task.local_size if task else _variable("LOCAL_WORLD_SIZE") or 1


def detect_task() -> Task | None:
    """None unless a scheduler has started several tasks, and no launcher has since given this process a rank."""
    size = _variable("WORLD_SIZE")
    if size == 1 or (size is not None and (_variable("RANK"), _variable("LOCAL_RANK")) != (None, None)):
        return None
    task = _mpi_task() or _slurm_task() or _sagemaker_task()
    return task if task is not None and task.size > 1 else None


def first_slurm_host(hosts: str) -> str:
    """The first name of a list such as `gpu[03-07,11],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _mpi_task() -> Task | None:
    for names in MPI_VARIABLES:
        size, rank, local_rank, local_size = map(_variable, names)
        if size is None or rank is None or local_rank is None or local_size is None:
            continue
        # Open MPI 4 names the node of mpirun itself, which gets the first rank if it takes part.
        starter = re.search(r"tcp://([\d.]+)", os.environ.get("OMPI_MCA_orte_hnp_uri", ""))  # noqa: SIM112
        hosts = first_slurm_host(os.environ.get("SLURM_JOB_NODELIST", ""))
        address = LOOPBACK if local_size == size else hosts or (starter[1] if starter else None)
        identity = [os.environ.get(name) for name in ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID")]
        return Task("mpirun", size, rank, local_rank, local_size, local_size == 1, *_store_address(address, identity))
    return None


def _slurm_task() -> Task | None:
    names = ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES", "SLURM_STEP_ID")
    if not all(os.environ.get(name, "").isdigit() for name in names) or "SLURM_PTY_PORT" in os.environ:
        return None  # Under `srun --pty` the other tasks are idle shells.
    size, rank, local_rank, nodes, step = (int(os.environ[name]) for name in names)
    if step >= _FIRST_SPECIAL_SLURM_STEP:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    node = _variable("SLURM_NODEID") or 0
    local_size = counts[node] if node < len(counts) else -(-size // nodes)
    address = LOOPBACK if nodes == 1 else first_slurm_host(os.environ.get("SLURM_STEP_NODELIST", "")) or None
    store_address = _store_address(address, [os.environ.get("SLURM_JOB_ID"), step])
    return Task("srun", size, rank, local_rank, local_size, size == nodes, *store_address)


def _sagemaker_task() -> Task | None:
    if (found := sagemaker.instances()) is None:
        return None
    hosts, rank = found
    return Task("SageMaker", len(hosts), rank, 0, 1, True, *_store_address(hosts[0], hosts))


def _store_address(address: str | None, identity: object) -> tuple[str | None, int]:
    port = 20000 + zlib.crc32(repr(identity).encode()) % 9000  # Below the ports that the system hands out.
    return os.environ.get("MASTER_ADDR") or address, _variable("MASTER_PORT") or port


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):
        return None
    if not text.isdigit():
        raise SettingError(f"The environment variable {name} is {text!r}, but it must be a whole number.")
    return int(text)
