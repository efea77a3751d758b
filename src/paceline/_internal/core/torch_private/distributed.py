"""Process groups: their store, their timeouts, and leaving them alone."""

from __future__ import annotations

import contextlib
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def get_timeout(group: dist.ProcessGroup) -> timedelta:
    """How long a collective on `group` may wait."""
    try:
        backend: Any = group._get_backend(group._device_types[0])
        timeout: timedelta = backend.options._timeout
    except (AttributeError, IndexError):  # MPI and backends written in Python have no options.
        return dist.default_pg_timeout
    return timeout


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    # torch 2.14 made this public, and warns about the old name.
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(timeout, group)


def collective_counts() -> dict[str, int]:
    """How many collectives this rank has started in each of its groups, where the backend counts them."""
    counts = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with contextlib.suppress(RuntimeError):
            counts[str(name)] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def abort_process_groups() -> None:
    """Drop every group without a word to the other ranks. `destroy_process_group` is a collective under NCCL."""
    dist.distributed_c10d._abort_process_group()


def flatten_mesh(mesh: Any, name: str) -> Any:
    """Join all dimensions of a `DeviceMesh` into one."""
    return mesh._flatten(name)
