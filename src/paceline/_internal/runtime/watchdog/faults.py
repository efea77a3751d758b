"""From the ranks' answers to a verdict. Only proof makes an error; silence and slowness never do."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from typing import Any

from paceline._internal.runtime.watchdog.report import Status, exit_headline

_NCCL_KINDS = ("allreduce", "allgather", "reducescatter", "broadcast", "alltoall")


def find_fault(statuses: Sequence[Status]) -> str | None:
    """Why the waiting ranks can never go on, if that is certain."""
    waiting = [each for each in statuses if each.waits_in]
    if not waiting:
        return None
    if missed := _exited_too_soon([each for each in statuses if each.has_exited], waiting):
        return exit_headline(missed)
    if ranks := _in_different_collectives(statuses) or _waiting_for_each_other(waiting):
        first, second = sorted(set(ranks))[:2]
        return f"Ranks {first} and {second} have entered different collective operations."
    return None


def has_yet_to_enter(status: Status, group: str, number: int) -> bool:
    return _progress(status).get(group, number) < number


def _exited_too_soon(exited: list[Status], waiting: list[Status]) -> list[int]:
    """An exited rank may well have done its part, or have no part in that group."""
    needed: dict[str, int] = {}
    for status in waiting:
        logged = [(group, operations[-1][0]) for group, operations in status.operations.items()]
        for group, number in [*logged, *([status.collective[:2]] if status.collective else [])]:
            needed[group] = max(needed.get(group, 0), number)
    return [each.rank for each in exited if any(n < needed.get(group, 0) for group, n in _progress(each).items())]


def _in_different_collectives(statuses: Sequence[Status]) -> list[int]:
    """Ranks whose collectives have the same number in one group, and are not of one kind."""
    kinds: dict[tuple[Any, ...], dict[str, int]] = {}
    for status in statuses:
        for group, operations in status.operations.items():
            for number, kind in operations:
                kinds.setdefault((group, number), {}).setdefault(kind, status.rank)
        if status.collective and status.collective[1] and (kind := _kind_of(status.collective[2])):
            kinds.setdefault(tuple(status.collective[:2]), {}).setdefault(kind, status.rank)
    return next((list(ranks.values()) for ranks in kinds.values() if len(ranks) > 1), [])


def _kind_of(name: str) -> str:
    """NCCL has several names for collectives that pair up, such as `all_gather` and `_all_gather_base`."""
    if name.startswith("gloo:"):
        return name
    return next((kind for kind in _NCCL_KINDS if kind in name.replace("_", "")), "")


def _waiting_for_each_other(waiting: list[Status]) -> list[int]:
    """Ranks that each wait in a collective which the next has not entered. Such waits are in different groups."""
    progress = {each.rank: _progress(each) for each in waiting}
    needs = {each.rank: tuple(each.needs) for each in waiting if each.needs}
    # A rank waits for a collective, and a collective for the ranks that are behind it. That keeps the graph small.
    graph: dict[Any, list[Any]] = {rank: [collective] for rank, collective in needs.items()}
    for group, number in set(needs.values()):
        graph[group, number] = [rank for rank in needs if progress[rank].get(group, number) < number]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        ranks = {each for each in error.args[1] if isinstance(each, int)}
        return list(ranks) if len(ranks) > 1 else []
    return []


def _progress(status: Status) -> dict[str, int]:
    """The number of the last collective that the rank has entered, by Paceline's log and by torch's recorder."""
    return {group: operations[-1][0] for group, operations in status.operations.items()} | status.entered
