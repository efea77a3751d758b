"""This process's groups and device, which all its Accelerators share."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from paceline._internal.core.errors import PacelineWarning, SettingError
from paceline._internal.core.paths import PACKAGE_FOLDER
from paceline._internal.core.settings.launching import ENABLE_CPU_AFFINITY
from paceline._internal.core.settings.training import CPU
from paceline._internal.core.torch_private.distributed import abort_process_groups
from paceline._internal.runtime.affinity import set_numa_affinity
from paceline._internal.runtime.devices import select_device, wait_for_stream
from paceline._internal.runtime.distributed import new_groups
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.init_process_group import adopt_group, start_group
from paceline._internal.runtime.environments.detect import RankInfo, detect_rank
from paceline._internal.runtime.watchdog.watchdog import stop_watchdog


@dataclass(frozen=True)
class DistributedContext:
    rank_info: RankInfo
    device: torch.device
    world: Group
    backend: str | None

    def __reduce__(self) -> tuple[object, ...]:
        """Process groups cannot be copied, so a copy is the context of whichever process loads it."""
        return init, (self.device.type == "cpu",)


_current: DistributedContext | None = None
_device_is_settled = False


def init(
    cpu: bool = False, backend: str | None = None, init_method: str | None = None, timeout: timedelta | None = None
) -> DistributedContext:
    """Connect to the other processes, once. Later calls share the group, and may only ask for the CPU."""
    global _current, _device_is_settled
    if _current is not None and _current.world.device_group is not _default_group():
        _current = None  # The script made or destroyed a group itself.
    cpu = cpu or CPU.resolve().value
    if _current is None:
        _current = _connect(cpu, backend, init_method, timeout)
    else:
        _adjust_group(_current, backend, timeout)
        if cpu or not _device_is_settled:
            _current = replace(_current, device=select_device(_current.rank_info, cpu))
    _device_is_settled = True
    return _current


def current() -> DistributedContext:
    """This process, connected with default options if it is not yet."""
    if _current is not None and _current.world.device_group is _default_group():
        return _current
    return init()


def unsettle_device() -> None:
    """Let the next `init` choose a device afresh. The group stays."""
    global _device_is_settled
    _device_is_settled = False


def destroy() -> None:
    """Destroy the group."""
    global _current
    _current = None
    stop_watchdog()
    if _default_group() is not None:
        dist.destroy_process_group()


def rank_info() -> RankInfo:
    """This process's rank and the world size, without connecting."""
    return _current.rank_info if _current is not None else _rank_in_group()


def warn(message: str, every_process: bool = False) -> None:
    """Warn at the caller's line, on the main process unless the cause is particular to this one."""
    if not every_process and rank_info().rank != 0:
        return
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(str(PACKAGE_FOLDER)):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, PacelineWarning, stacklevel=level)


class Warnings:
    """Gives each kind of warning once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, kind: str, message: str, every_process: bool = False) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warn(message, every_process)

    def mute(self, kind: str) -> None:
        self._given.add(kind)


def _default_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def _rank_in_group() -> RankInfo:
    found, group = detect_rank(), _default_group()
    if group is None:
        return found
    local_rank = found.local_rank if found.launched else group.rank()
    return RankInfo(group.rank(), group.size(), local_rank, launched=True)


def _connect(cpu: bool, backend: str | None, init_method: str | None, timeout: timedelta | None) -> DistributedContext:
    found = _rank_in_group()
    device = select_device(found, cpu)
    if ENABLE_CPU_AFFINITY.resolve().value:
        set_numa_affinity(found.local_rank)
    carrier = torch.device("cpu") if device.type == "xla" else device  # XLA's strategy reduces on the device itself.
    if _default_group() is None and found.size > 1:
        start_group(found, carrier, backend, init_method, timeout)
        atexit.register(_leave_at_exit, os.getpid())
    elif found.size > 1:
        adopt_group(found, carrier)
    group = _default_group()
    if group is None:
        return DistributedContext(found, device, Group(device=device), None)
    return DistributedContext(found, device, new_groups.world_group(carrier, timeout), str(dist.get_backend()))


def _adjust_group(process: DistributedContext, backend: str | None, timeout: timedelta | None) -> None:
    """Apply options that arrive when the group already stands."""
    if process.world.size == 1:
        return
    if backend is not None and backend not in str(process.backend):
        raise SettingError(
            f"The backend {backend!r} (set in code) comes too late: the processes are connected by "
            f"{process.backend!r}. Pass it to the first Accelerator, PartialState or TrainingArguments."
        )
    if timeout is not None:
        new_groups.set_all_timeouts(timeout)


def _leave_at_exit(owner: int) -> None:
    """Leave without waiting for the other ranks, which may be far from their own end, or waiting for this one."""
    global _current
    # After a crash the peers may never answer, and a forked child does not own the group.
    if os.getpid() != owner or hasattr(sys, "last_value") or _default_group() is None:
        return
    if _current is not None:
        wait_for_stream(_current.world.device)  # The others still need this rank's part in what it has queued.
    _current = None
    stop_watchdog()
    abort_process_groups()
