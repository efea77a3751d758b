"""Making further process groups: the gloo groups that carry CPU tensors and objects beside a device's backend."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import sys
import weakref
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from paceline._internal.core.settings.process_groups import SEPARATE_HOST_GROUP
from paceline._internal.core.torch_private.distributed import get_timeout, set_timeout
from paceline._internal.runtime.devices import CPU
from paceline._internal.runtime.distributed.group import Group, carries_cpu_tensors
from paceline._internal.runtime.watchdog import collective_log
from paceline._internal.runtime.watchdog.report import name_ranks

# A rank that gloo has not reached gives up after five times this long.
CONNECT_SECONDS, _CONNECT_SECONDS_PER_RANK = 8.0, 0.1
_SPARE_DESCRIPTORS = 256
_log = logging.getLogger(__name__)

_following_timeout: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def needs_cpu_group(device_group: dist.ProcessGroup) -> bool:
    if device_group.size() == 1 or "fake" in dist.get_backend(device_group):
        return False
    return not carries_cpu_tensors(device_group) or SEPARATE_HOST_GROUP.resolve().value


def world_group(device: torch.device, timeout: timedelta | None) -> Group:
    """All ranks, with a gloo group beside the default group if that needs one. Every rank calls this."""
    default = dist.group.WORLD
    assert default is not None
    _following_timeout.clear()
    _following_timeout.add(default)
    world = Group.of(default, default, device)
    if needs_cpu_group(default) and (cpu_group := _connect(world, default)) is not None:
        inherited = get_timeout(default)
        is_default = inherited == dist.constants.default_pg_nccl_timeout  # Too short to wait for a download.
        _follow_timeout(cpu_group, max(inherited, timeout or (dist.default_pg_timeout if is_default else inherited)))
        return Group.of(default, cpu_group, device)
    return world


def subgroup(world: Group, device_group: dist.ProcessGroup) -> Group:
    """The ranks of `device_group`, with a gloo group if `world` has one. Every rank calls this, with its own group."""
    cpu_group = _connect_like(world, device_group) if world.cpu_group is not world.device_group else None
    return Group.of(device_group, cpu_group or device_group, world.device)


def another_cpu_group(world: Group) -> Group | None:
    """The same ranks in a gloo group of their own, or None if gloo cannot connect them. Every rank calls this."""
    assert world.device_group is not None
    if world.size > 1 and (world.host_device != CPU or "fake" in dist.get_backend(world.device_group)):
        return None
    made = _connect_like(world, world.device_group)
    return None if made is None else dataclasses.replace(world, device=CPU, device_group=made, cpu_group=made)


def follow_world_timeout(world: Group, group: dist.ProcessGroup) -> None:
    """torch gives a new group its backend's default timeout, whatever the job's is."""
    assert world.device_group is not None
    _follow_timeout(group, get_timeout(world.device_group))


def set_all_timeouts(timeout: timedelta) -> None:
    for group in list(_following_timeout):
        _follow_timeout(group, timeout)


def allow_descriptors(count: int) -> None:
    """Gloo opens a socket to every other rank, and many systems allow a process 1,024 unless it asks for more."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < psutil.Process().num_fds() + count + _SPARE_DESCRIPTORS or count > _SPARE_DESCRIPTORS:
            # On top of the old limit, so that the script keeps as many as it had for its own files.
            wanted = max(soft, psutil.Process().num_fds() + _SPARE_DESCRIPTORS) + count
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _follow_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    _following_timeout.add(group)
    if get_timeout(group) != timeout:
        set_timeout(group, timeout)


def _connect_like(world: Group, members: dist.ProcessGroup) -> dist.ProcessGroup | None:
    assert world.cpu_group is not None
    if (made := _connect(world, members)) is not None:
        _follow_timeout(made, get_timeout(world.cpu_group))
    return made


def _connect(world: Group, members: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """A gloo group of these ranks, if it connects on every rank of `world`. Some clusters let only NCCL through."""
    ranks = dist.get_process_group_ranks(members)
    patience = timedelta(seconds=CONNECT_SECONDS + _CONNECT_SECONDS_PER_RANK * len(ranks))
    made, failure = None, None
    allow_descriptors(len(ranks))
    world.all_gather_object("connecting a gloo group", None)  # So that a late rank does not use up the patience.
    with collective_log.Operation(None, "connecting a gloo group"):
        try:
            # torch-xla replaces dist.new_group with a function that lacks some arguments.
            made = dist.distributed_c10d.new_group(
                ranks, patience, "gloo", use_local_synchronization=len(ranks) < world.size
            )
        except (RuntimeError, ValueError) as error:
            failure = str(error).strip().partition("\n")[0][:200] or repr(error)
    failures = {rank: each for rank, each in enumerate(world.all_gather_object("a gloo group", failure)) if each}
    if failures and made is not None:
        dist.destroy_process_group(made)
    if failures and world.rank == 0:
        _log.warning(
            "%s could not connect over gloo (%s). The job goes on without it, so gathers wait for the device and saves "
            "block. To fix it, set GLOO_SOCKET_IFNAME to an interface over which the nodes reach each other.",
            name_ranks(failures),
            next(iter(failures.values())),
        )
    return None if failures else made
