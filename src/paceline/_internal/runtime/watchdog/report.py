"""What each rank says of itself, and the report that is made of it."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

_MOST_GROUPS = 5
_MOST_RUNS = 6
ADVICE = "Every rank must make the same collective calls, and take the same number of steps."


@dataclass
class Status:
    """What one rank says of itself.

    Attributes:
        lines: Its stack, innermost first.
        called: The function of torch's, Paceline's or Python's that the innermost line has called.
        collective: The group, number and name of torch's oldest unfinished collective, if the rank waits.
        needs: The group and number of the collective, torch's or Paceline's, without which it cannot go on.
        operations: By group, the numbers and kinds of Paceline's latest collectives.
        entered: By group, the number of its last collective of torch's. Empty unless it waits or has exited.
    """

    rank: int
    host: str = ""
    lines: list[str] = field(default_factory=list)
    called: str = ""
    waits_in: str | None = None
    seconds: float = 0.0
    collective: Sequence[Any] | None = None
    needs: Sequence[Any] | None = None
    operations: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    entered: dict[str, int] = field(default_factory=dict)
    has_exited: bool = False

    def encode(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":")) + "\n"


def decode(text: str | bytes) -> list[Status]:
    return [Status(**json.loads(line)) for line in text.splitlines()]


def exit_headline(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} exited, and others still need {_them(ranks)}."


def describe(statuses: Sequence[Status], size: int) -> str:
    """Where every rank is. Ranks with the same stack are one entry, and the rare entries come first."""
    groups: dict[tuple[Any, ...], list[Status]] = {}
    for status in sorted(statuses, key=lambda status: status.rank):
        groups.setdefault((status.waits_in, status.has_exited, *status.lines), []).append(status)
    ordered = sorted(groups.values(), key=lambda group: (group[0].waits_in is not None, len(group)))
    shown = ordered if len(ordered) <= _MOST_GROUPS else [*ordered[: _MOST_GROUPS - 1], ordered[-1]]
    several_hosts = len({status.host for status in statuses}) > 1
    lines = [line for group in shown for line in _describe_group(group, several_hosts)]
    if rest := [status.rank for group in ordered[len(shown) - 1 : -1] for status in group]:
        lines.append(f"{name_ranks(rest)}: in {len(ordered) - len(shown)} other places.")
    if silent := set(range(size)) - {status.rank for status in statuses}:
        lines.append(f"{name_ranks(silent)}: no answer (not started, dead, cut off, or in a call that holds the GIL).")
    return "\n".join(f"  {line}" for line in lines)


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "Ranks 0-3, 7"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    names = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MOST_RUNS])
    return f"Rank{'s' * (len(ordered) > 1)} {names}" + f", ... ({len(ordered)} in all)" * (len(runs) > _MOST_RUNS)


def _describe_group(group: list[Status], several_hosts: bool) -> list[str]:
    first, hosts = group[0], {status.host for status in group}
    who = name_ranks(status.rank for status in group) + f" on {first.host}" * (several_hosts and len(hosts) == 1)
    if first.has_exited:
        state = "left the group" if first.lines else "exited"
    elif first.waits_in:
        state = f"waiting in {first.waits_in} for {max(status.seconds for status in group):.0f} s"
    else:
        state = "busy" + f" in {first.called}" * bool(first.called)
    return [f"{who}: {state}" + (", at" if first.lines else "."), *(f"  {line}" for line in first.lines)]


def _them(ranks: list[int]) -> str:
    return "it" if len(ranks) == 1 else "them"
