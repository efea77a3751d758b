"""torch's flight recorder, which sees the collectives of DDP, FSDP and the script."""

from __future__ import annotations

import json
import threading
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# NCCL has a recorder of its own.
_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}


class Collective(NamedTuple):
    """`group` is the same text on every rank. A send or a receive has the number 0."""

    group: str
    number: int
    name: str


class Backlog(NamedTuple):
    """A process group with work outstanding. The value changes when the group gets on."""

    recorder: str
    group_id: str
    last_completed: int


def backlogs() -> dict[Backlog, int]:
    """With the number of the last collective that each group has been given. This is cheap."""
    return {
        Backlog(recorder, group, int(status["last_completed_collective"])): int(status["last_enqueued_collective"])
        for recorder, dump in _dumps(with_entries=False, only_active=True)
        for group, status in dump.get("pg_status", {}).items()
        if int(status["last_enqueued_collective"]) > max(0, int(status["last_completed_collective"]))
    }


def oldest_unfinished(since_ns: int, watched_thread: int, backlog: Backlog | None) -> Collective | None:
    """In the group of `backlog`, or in any.

    Work that other Python threads have started, such as a save in the background, keeps nobody waiting.
    """
    # Autograd's threads, which torch starts, appear as dummies.
    own = (each for each in threading.enumerate() if type(each).__name__ != "_DummyThread")
    background = {str(each.ident) for each in own if each.ident != watched_thread}
    for entry in _entries(since_ns, only_active=True):
        if backlog is not None and (entry["recorder"], str(entry["pg_id"])) != backlog[:2]:
            continue
        if not entry["retired"] and entry["state"] != "completed" and entry.get("thread_id") not in background:
            return _collective_of(entry)
    return None


def latest_numbers(since_ns: int) -> dict[str, int]:
    """The number of the last collective that this rank has entered in each group."""
    entered = map(_collective_of, _entries(since_ns, only_active=False))
    return {each.group: each.number for each in entered if each.number}


def gloo_collective_counts() -> dict[str, int]:
    """By the names of the groups that are on record. Unlike gloo's own count, this leaves out sends and receives."""
    entries = (each for each in _entries(0, only_active=False) if each["recorder"] == "gloo" and not each["is_p2p"])
    return {each["process_group"][0]: each["collective_seq_id"] for each in entries}


def _collective_of(entry: dict[str, Any]) -> Collective:
    # NCCL closes a batch of sends with a "coalesced" entry, which not every rank has.
    is_shared = not entry["is_p2p"] and entry["profiling_name"] != "nccl:coalesced"
    return Collective(entry["group"], entry["collective_seq_id"] if is_shared else 0, entry["profiling_name"])


def _entries(since_ns: int, only_active: bool) -> list[dict[str, Any]]:
    entries = [
        entry | {"recorder": recorder, "group": _group_key(recorder, entry["process_group"][0], dump)}
        for recorder, dump in _dumps(True, only_active)
        for entry in dump.get("entries", ())
        if entry["time_created_ns"] >= since_ns
    ]
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def _group_key(recorder: str, name: str, dump: dict[str, Any]) -> str:
    if recorder != "nccl":
        return f"{recorder} {name}"
    # In torch 2.9, the groups that `split_group` makes in one call have one name.
    ranks = str(dump.get("pg_config", {}).get(name, {}).get("ranks"))
    return f"{recorder} {name} {zlib.crc32(ranks.encode())}"


def _dumps(with_entries: bool, only_active: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for recorder, name in _DUMPS.items():
        if (dump := getattr(torch._C._distributed_c10d, name, None)) is not None:
            yield recorder, json.loads(dump(with_entries, only_active))
