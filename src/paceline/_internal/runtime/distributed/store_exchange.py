"""Exchanging small values through the job's store. Unlike a collective, this does no harm if some ranks never come."""

from __future__ import annotations

import json
import time
from typing import Any, TypeVar

from paceline._internal.runtime.distributed import pickling
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.watchdog import collective_log

T = TypeVar("T")
_WAIT_FOR_MAIN, _WAIT_AFTER_SIGN = 300.0, 20.0


def gather_on_last(group: Group, key: str, value: Any, count: int) -> dict[int, Any] | None:
    """Leave a JSON value under `key`. The last of `count` ranks to do so gets them all, by rank. Nobody waits."""
    store, key = _store_of(group), f"paceline/{key}"
    try:
        store.append(key, json.dumps([group.rank, value]) + "\n")
        if store.add(f"{key}/count", 1) != count:
            return None
        lines = store.get(key).splitlines()
        store.delete_key(key)
        store.delete_key(f"{key}/count")
    except RuntimeError:  # The rank that hosts the store has finished.
        return None
    return dict(sorted(map(json.loads, lines)))


def is_first_to(group: Group, key: str) -> bool:
    """True for one call in the whole job."""
    return bool(_store_of(group).add(f"paceline/{key}", 1) == 1)


def from_main_rank(group: Group, key: str, value: T, operation: str, sign: str | None = None) -> T:
    """Rank 0's value. That rank does not wait, and the others keep their own if it does not come within minutes.

    They wait only for seconds once rank 0 has left a value under `sign`, which suggests that it will not come.
    """
    store, key = _store_of(group), f"paceline/{key}"
    if group.rank == 0:
        store.set(key, pickling.dumps(value))
        return value
    deadline, pause = time.monotonic() + _WAIT_FOR_MAIN, 0.0005
    with collective_log.Operation(None, "wait", operation):
        # A blocking wait would lock the store's connection for other threads.
        while not store.check([key]):
            if sign is not None and store.check([f"paceline/{sign}"]):
                deadline, sign = min(deadline, time.monotonic() + _WAIT_AFTER_SIGN), None
            if time.monotonic() > deadline:
                return value
            time.sleep(pause := min(0.1, 1.2 * pause))
    received: T = pickling.loads(store.get(key), group.device)
    if store.add(f"{key}/count", 1) == group.size - 1:
        store.delete_key(key)
        store.delete_key(f"{key}/count")
    return received


def _store_of(group: Group) -> Any:
    assert group.cpu_group is not None
    return group.cpu_group.get_group_store()
