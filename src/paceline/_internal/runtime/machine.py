"""Questions about this node: its kind of accelerator, its ports, its kernel and this process's place on it."""

from __future__ import annotations

import platform
import re
import socket
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from paceline._internal.core.constants import TORCH_DISTRIBUTED_BACKENDS
from paceline._internal.core.variables import get_int_from_env
from paceline._internal.runtime.devices import distributed_type_for
from paceline._internal.runtime.environments.detect import LOOPBACK, MPI_VARIABLES
from paceline._internal.runtime.process import warn

_DEFAULT_PORT = 29500
_OLDEST_KERNEL = (5, 5)


def get_torch_accelerator_backend(check_available: bool = True) -> tuple[str | None, Any]:
    """The accelerator's type and its module, such as `("cuda", torch.cuda)`, or `(None, None)`.

    Args:
        check_available: False gives what torch was built for, and asks no driver.
    """
    device = torch.accelerator.current_accelerator(check_available=check_available)
    return (None, None) if device is None else (device.type, torch.get_device_module(device.type))


def get_current_device_type() -> tuple[str, str]:
    """The device type, and the `DistributedType` of several processes on it. No device is initialised."""
    kind, module = get_torch_accelerator_backend(check_available=False)
    if kind is None or not module.device_count():
        return "cpu", "NO"
    return kind, distributed_type_for(torch.device(kind), 1 if kind == "mps" else 2).value


def get_distributed_backend(device_type: str | None) -> str | None:
    """The backend of process groups on an accelerator, or None if it has none.

    Args:
        device_type: Such as `"cuda"`.
    """
    if device_type == "xpu" and not is_xccl_available():
        return None
    return TORCH_DISTRIBUTED_BACKENDS.get(device_type or "")


def is_xccl_available() -> bool:
    """Whether torch has the backend for Intel GPUs."""
    return dist.is_available() and dist.is_xccl_available()


def get_accelerator_free_memory(device_module: Any, device_index: int) -> int:
    """The bytes that are free on a device.

    Args:
        device_module: The module from `get_torch_accelerator_backend`, or `torch.accelerator`.
        device_index: The device's number.
    """
    free_and_total = getattr(device_module, "mem_get_info", None) or device_module.get_memory_info
    return int(free_and_total(device_index)[0])


@dataclass
class CPUInformation:
    """A process's place in a job.

    Args:
        rank: Its rank.
        world_size: The number of ranks.
        local_rank: Its rank on its node.
        local_world_size: The number of ranks on its node.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def get_cpu_distributed_information() -> CPUInformation:
    """This process's place, from the variables of `torchrun` or MPI."""
    sizes, ranks, local_ranks, local_sizes = zip(
        ("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"), *MPI_VARIABLES, strict=True
    )
    return CPUInformation(
        get_int_from_env(ranks, 0),
        get_int_from_env(sizes, 1),
        get_int_from_env(local_ranks, 0),
        get_int_from_env(local_sizes, 1),
    )


def are_libraries_initialized(*library_names: str) -> list[str]:
    """Those of some modules that are imported already.

    Args:
        *library_names: The modules' names.
    """
    return [name for name in library_names if name in sys.modules]


def is_port_in_use(port: int | None = None) -> bool:
    """Whether something on this node listens on a TCP port.

    Args:
        port: The default is 29500, the usual port of rank 0.
    """
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, _DEFAULT_PORT if port is None else port)) == 0


def get_free_port() -> int:
    """A TCP port that is free on this node now."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def check_os_kernel() -> None:
    """Warn if this node runs Linux older than 5.5, on which distributed jobs can hang."""
    system = platform.uname()
    release = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if system.system == "Linux" and release and release < _OLDEST_KERNEL:
        warn(f"Distributed jobs can hang on Linux {system.release}. Upgrade the kernel to 5.5 or later.")
