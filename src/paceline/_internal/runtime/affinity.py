"""Binding a process to the cores that suit it."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import psutil
import torch

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings.training import CPU, DEBUG
from paceline._internal.runtime.devices import accelerator_type
from paceline._internal.runtime.environments.detect import detect_local_size

_PCI_DEVICES = Path("/sys/bus/pci/devices")


def override_numa_affinity(local_process_index: int, verbose: bool | None = None) -> None:
    """Bind this process to the cores nearest its GPU, or without a GPU to an equal part of the cores.

    Args:
        local_process_index: The local rank of this process.
        verbose: Print the cores. By default they are printed in debug mode only.
    """
    if not hasattr(os, "sched_setaffinity"):
        return  # Only Linux lets a process choose.
    uses_cuda = accelerator_type() == "cuda" and not CPU.resolve().value
    cores = _cores_near(local_process_index) if uses_cuda else _equal_part_of_cores(local_process_index)
    cores = sorted(set(cores) & set(_cores_at_start())) or _cores_at_start()
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
    if DEBUG.resolve(verbose).value:
        print(f"Local process {local_process_index} runs on the cores {cores}.")


@functools.cache
def set_numa_affinity(local_process_index: int, verbose: bool | None = None) -> None:
    """Like `override_numa_affinity`, but a repeated call does nothing.

    Args:
        local_process_index: The local rank of this process.
        verbose: Print the cores. By default they are printed in debug mode only.
    """
    override_numa_affinity(local_process_index, verbose)


def parse_core_list(text: str) -> list[int]:
    """Linux's form, such as `0-3,8`."""
    bounds = [part.split("-") for part in text.strip().split(",") if part]
    return [core for each in bounds for core in range(int(each[0]), int(each[-1]) + 1)]


@functools.cache
def _cores_at_start() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def _cores_near(index: int) -> list[int]:
    gpu: Any = torch.cuda.get_device_properties(index if torch.cuda.device_count() > 1 else 0)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    try:
        return parse_core_list((_PCI_DEVICES / address / "local_cpulist").read_text())
    except OSError:
        return []  # Virtual machines may hide the topology.


def _equal_part_of_cores(index: int) -> list[int]:
    count = detect_local_size()
    if not 0 <= index < count:
        raise SettingError(f"local_process_index is {index}, but this node's processes are 0 to {count - 1}.")
    cores = sorted(_cores_at_start(), key=_position)
    start = index * len(cores) // count
    return cores[start : max(start + 1, (index + 1) * len(cores) // count)]


def _position(core: int) -> tuple[int, ...]:
    """Sorts the threads of a core, and the cores of a socket, next to each other."""
    folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        return (*(int((folder / name).read_text()) for name in ("physical_package_id", "core_id")), core)
    except OSError:
        return (0, core, core)
