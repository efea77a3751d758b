"""Making torch's default process group."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from paceline._internal.core.errors import CollectiveError, SettingError
from paceline._internal.core.torch_private.distributed import default_store
from paceline._internal.runtime.distributed import new_groups
from paceline._internal.runtime.distributed.startup_barrier import FRESH_STORE_VARIABLE, StartupBarrier, exited_ranks
from paceline._internal.runtime.distributed.stores import connect_store, has_libuv, serve_store
from paceline._internal.runtime.environments.detect import RankInfo, detect_task
from paceline._internal.runtime.network import gloo_variables, is_loopback, own_address_towards
from paceline._internal.runtime.watchdog import collective_log
from paceline._internal.runtime.watchdog.report import exit_headline
from paceline._internal.runtime.watchdog.watchdog import explain_lost_peers, start_watchdog

_groups_started, _groups_found = itertools.count(), itertools.count()
_served: dict[int, TCPStore] = {}


def start_group(
    found: RankInfo, device: torch.device, backend: str | None, init_method: str | None, timeout: timedelta | None
) -> None:
    backend = _choose_backend(device, backend)
    if init_method not in (None, "env://"):
        dist.init_process_group(backend, init_method, timeout, found.size, found.rank)
        adopt_group(found, device)
        return
    if (task := detect_task()) is not None:
        os.environ.update(task.variables())
    store = _open_store(found, timeout or dist.default_pg_timeout)
    prefix = f"{_attempt(found)}/started/{next(_groups_started)}"
    _watch_through(store, prefix, found, device)
    with collective_log.Operation(None, "the start of the process group"):
        own_part = PrefixStore(_wait_for_all(store, prefix, found, timeout or dist.default_pg_timeout), store)
        _choose_gloo_interface(own_part, os.environ["MASTER_ADDR"], found.size)
        if "gloo" in backend:
            new_groups.allow_descriptors(found.size)
        dist.init_process_group(backend, timeout=timeout, world_size=found.size, rank=found.rank, store=own_part)
    explain_lost_peers()


def adopt_group(found: RankInfo, device: torch.device) -> None:
    """The watchdog needs a TCP store, which a group has unless it was made with a file or is a fake."""
    store = own_part = default_store()
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if not isinstance(store, TCPStore):
        return
    prefix = f"{_attempt(found)}/found/{next(_groups_found)}"
    _watch_through(store, prefix, found, device)
    explain_lost_peers()
    if dist.group.WORLD is not None and new_groups.needs_cpu_group(dist.group.WORLD):
        with collective_log.Operation(None, "the start of the process group"):
            _choose_gloo_interface(PrefixStore(prefix, own_part), store.host, found.size)


def _choose_gloo_interface(store: Any, main_host: str, size: int) -> None:
    """Point gloo at the interface that leads to the other nodes. Every rank calls this.

    Gloo would take the address of the host name, which is often 127.0.1.1. For the same reason the main node may
    see only loopback on its way to itself, so there the ranks take the way to another node.
    """
    address = None
    with contextlib.suppress(OSError):
        address = own_address_towards(main_host)
    is_main_node = address is not None and is_loopback(address)
    if address is not None and not is_main_node:
        store.set("another node", address)
    store.add("addresses", 1)
    while is_main_node and store.add("addresses", 0) < size and not store.check(["another node"]):
        time.sleep(0.01)
    target = store.get("another node").decode() if is_main_node and store.check(["another node"]) else address
    if target is not None:
        os.environ.update(gloo_variables(target))


def _watch_through(store: TCPStore, prefix: str, found: RankInfo, device: torch.device) -> None:
    store_rank = None if _launcher_keeps_store() else 0
    may_be_stale = store_rank is None and not _is_one_node(found) and FRESH_STORE_VARIABLE not in os.environ
    start_watchdog(found, device, store.host, store.port, prefix, store_rank, may_be_stale)


def _wait_for_all(store: TCPStore, prefix: str, found: RankInfo, timeout: timedelta) -> str:
    """Returns a prefix under which no earlier process has written."""
    barrier = StartupBarrier(PrefixStore(f"{prefix}/roll", store), found)
    while True:
        # Asked first: a rank that exits after taking part has seen the call complete.
        gone = [rank for rank in exited_ranks(store) if rank < found.size]
        if barrier.is_complete():
            return f"{prefix}/{barrier.name}"
        if gone:
            raise CollectiveError(
                f"{exit_headline(gone)} Every rank must make its Accelerator or PartialState before it exits."
            )
        if barrier.seconds > timeout.total_seconds():
            raise CollectiveError(
                f"Not all {found.size} ranks have started in {timeout.total_seconds():g} s. Check that each "
                "reaches its Accelerator, or allow more time with InitProcessGroupKwargs(timeout=...)."
            )
        time.sleep(barrier.pause)


def _choose_backend(device: torch.device, backend: str | None) -> str:
    native = dist.get_default_backend_for_device(device)
    if backend is None:
        return native if dist.is_backend_available(native) else "gloo"  # CUDA on Windows has no NCCL.
    if not dist.is_backend_available(backend) or (backend == "nccl" != native):
        raise SettingError(
            f"The backend {backend!r} (set in code) cannot connect {device.type} processes here. "
            f"Leave it out, to get {native!r}."
        )
    return backend


def _open_store(found: RankInfo, timeout: timedelta) -> TCPStore:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "").strip()
    if not host or not port.isdigit():
        raise SettingError(
            f"This is one of {found.size} processes, but MASTER_ADDR and MASTER_PORT do not say where the store is. "
            "Start the script with `paceline launch` or `torchrun`, or set both."
        )
    if found.rank != 0 or _launcher_keeps_store():
        return connect_store(host, int(port), timeout)
    return _own_store(host, int(port), timeout)


def _own_store(host: str, port: int, timeout: timedelta) -> TCPStore:
    """It stays for the life of the process, so that a later group finds it whatever became of the first."""
    if port not in _served:
        try:
            _served[port] = serve_store(host, port, timeout, shared=True)
        except OSError as error:
            try:  # The port may be held by the store of a group that the script made earlier.
                _served[port] = TCPStore(
                    host, port, None, True, timeout, False, multi_tenant=True, use_libuv=has_libuv()
                )
            except dist.DistError:
                raise SettingError(
                    f"Rank 0 cannot listen on port {port}: {error.strerror}. Set another MASTER_PORT for all processes."
                ) from None
    return connect_store(_served[port].host, port, timeout)


def _launcher_keeps_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _is_one_node(found: RankInfo) -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == str(found.size)


def _attempt(found: RankInfo) -> str:
    """torchrun keeps its store over restarts, with the addresses of dead processes in it.

    Its count of restarts can differ between nodes, so it helps on one node only.
    """
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if _is_one_node(found) else ""
    return f"paceline/{restarts}"
