"""torch's flight recorder, which sees the collectives of DDP, FSDP and the script. Its interface is private."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# NCCL has a recorder of its own.
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


class Collective(NamedTuple):
    channel: str
    number: int
    name: str


class Mark(NamedTuple):
    """A channel with work outstanding. Its mark changes when it gets on."""

    source: str
    channel_id: str
    last_completed: int


def unfinished_channels() -> dict[Mark, int]:
    """With the number of the last collective that each has been given. This is cheap."""
    return {
        Mark(source, channel, int(status["last_completed_collective"])): int(status["last_enqueued_collective"])
        for source, dump in _dumps(with_entries=False, only_active=True)
        for channel, status in dump.get("pg_status", {}).items()
        if int(status["last_enqueued_collective"]) > max(0, int(status["last_completed_collective"]))
    }


def oldest_unfinished(since_ns: int, watched_thread: int, mark: Mark | None) -> Collective | None:
    """On the channel of `mark`, or on any.

    Work that other Python threads have started, such as a save in the background, keeps nobody waiting.
    """
    # Autograd's threads, which torch starts, appear as dummies.
    own = (each for each in threading.enumerate() if type(each).__name__ != "_DummyThread")
    background = {str(each.ident) for each in own if each.ident != watched_thread}
    for entry in _entries(since_ns, only_active=True):
        if mark is not None and (entry["source"], str(entry["pg_id"])) != (mark.source, mark.channel_id):
            continue
        if not entry["retired"] and entry["state"] != "completed" and entry.get("thread_id") not in background:
            number = 0 if entry["is_p2p"] else entry["collective_seq_id"]
            return Collective(entry["process_group"][0], number, entry["profiling_name"])
    return None


def latest_numbers(since_ns: int) -> dict[str, int]:
    """The number of the last collective that this rank has entered on each channel."""
    entries = _entries(since_ns, only_active=False)
    return {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries if not entry["is_p2p"]}


def _entries(since_ns: int, only_active: bool) -> list[dict[str, Any]]:
    entries = [
        entry | {"source": source} for source, dump in _dumps(True, only_active) for entry in dump.get("entries", ())
    ]
    return sorted((each for each in entries if each["time_created_ns"] >= since_ns), key=lambda e: e["time_created_ns"])


def _dumps(with_entries: bool, only_active: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in _DUMPS:
        if (dump := getattr(torch._C._distributed_c10d, name, None)) is not None:
            yield name, json.loads(dump(with_entries, only_active))
