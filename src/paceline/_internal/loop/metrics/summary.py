"""From every rank's measurements to the job's figures, and to the rank that holds it up."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from paceline._internal.runtime.watchdog.report import name_ranks

KEYS = (
    "samples_per_second",
    "tokens_per_second",
    "step_seconds",
    "data_wait_fraction",
    "slowest_rank",
    "peak_memory_bytes",
    "mfu",
)
# A delay is worth a warning if it has this share of a step, and is not so short that a toy model would get one.
_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.2, 0.005


class Times(NamedTuple):
    """The seconds of a mean step: waiting for data, in backward passes and gathers, and computing outside them."""

    data: float
    shared: float
    compute: float

    @property
    def own(self) -> float:
        return self.data + self.compute

    @classmethod
    def mean(cls, seconds: float, data: float, shared: float, steps: int) -> Times:
        return cls(data / steps, shared / steps, max(0.0, seconds - data - shared) / steps)


class RankFigures(NamedTuple):
    """Amounts are per step.

    Attributes:
        usual: Of the latest steps, without the slowest, which one hiccup may have caused.
        uncertainty: The standard error of `usual.compute`. Batches of many lengths make ranks differ by chance.
    """

    shard: int
    times: Times | None = None
    usual: Times | None = None
    samples: float | None = None
    tokens: float | None = None
    flops: float | None = None
    peak_flops: float | None = None
    memory: int | None = None
    loss: float = 0.0
    losses: int = 0
    steps: int = 0
    uncertainty: float = 0.0


class Straggler(NamedTuple):
    rank: int
    seconds: float  # By how much it is later than a typical rank.
    is_data: bool


def summarise(ranks: Sequence[RankFigures], hides_waits: bool) -> tuple[dict[str, Any], dict[int, Times]]:
    """The figures, and each rank's times. With `hides_waits`, ranks wait for each other in forward passes too."""
    figures: dict[str, Any] = dict.fromkeys(KEYS)
    figures["peak_memory_bytes"] = max((each.memory for each in ranks if each.memory is not None), default=None)
    times = _aligned({rank: each.times for rank, each in enumerate(ranks) if each.times is not None})
    if not times or (seconds := min(map(sum, times.values()))) <= 0:
        return figures, {}
    figures["step_seconds"] = seconds
    for name in ("samples", "tokens"):
        # The ranks that share a batch have each counted it.
        shards = {each.shard: amount for each in ranks if (amount := getattr(each, name)) is not None}
        if shards:
            figures[f"{name}_per_second"] = sum(shards.values()) / seconds
    if any(each.samples is not None for each in ranks):
        figures["data_wait_fraction"] = min(1.0, max(each.data for each in times.values()) / seconds)
    slow = _straggler(times)
    if not hides_waits or slow.seconds >= 0.1 * seconds:
        figures["slowest_rank"] = slow.rank
    if all(each.flops and each.peak_flops for each in ranks):
        figures["mfu"] = sum(each.flops or 0 for each in ranks) / sum(each.peak_flops or 0 for each in ranks) / seconds
    return figures, _without_waits_for(slow, times)


def diagnose(ranks: Sequence[RankFigures]) -> dict[str, str]:
    """What holds the job up, as warnings by their kind."""
    times = _aligned({rank: each.usual for rank, each in enumerate(ranks) if each.usual is not None})
    if len(times) < len(ranks):
        return {}
    seconds, found = min(map(sum, times.values())), {}
    notable = max(_NOTABLE_SECONDS, _NOTABLE_SHARE * seconds)
    if starved := [rank for rank, each in times.items() if each.data >= notable]:
        wait, is_all = max(each.data for each in times.values()), len(starved) == len(ranks)
        found["data"] = (
            f"{name_ranks(starved)} {'waits' if len(starved) == 1 else 'wait'} for data for "
            f"{min(1, wait / seconds):.0%} of each step ({duration(wait)} of {duration(seconds)})"
            f"{'' if is_all else ', and the others wait in turn'}. Give the DataLoader more num_workers, with "
            "persistent_workers=True, or do less in the data set and in collate_fn."
            + ("" if is_all else " Check the disk and the CPUs there, and whether that share of the data is heavier.")
        )
    slow = _straggler(times)
    if not slow.is_data and slow.seconds >= max(notable, 5 * ranks[slow.rank].uncertainty):
        found["compute"] = (
            f"Rank {slow.rank} keeps the others waiting: its forward pass, with the script's code around it, takes "
            f"{duration(slow.seconds)} longer than theirs, of a step of {duration(seconds)}. Look for a throttled or "
            "shared device, for longer samples on that rank, and for work that only it does, such as logging."
        )
    return found


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _aligned(times: dict[int, Times]) -> dict[int, Times]:
    """Ranks step together, so one whose steps seem longer has waited through another's pause, such as a save."""
    if not times:
        return times
    shortest, aligned = min(times.values(), key=sum), {}
    for rank, each in times.items():
        beyond = [max(0.0, own - other) for own, other in zip(each, shortest, strict=True)]
        share = (sum(each) - sum(shortest)) / (sum(beyond) or 1)
        aligned[rank] = Times(*(own - share * extra for own, extra in zip(each, beyond, strict=True)))
    return aligned


def _straggler(times: dict[int, Times]) -> Straggler:
    """If a forward pass begins with a collective, ranks wait there for one with slow data, and all seem slow."""
    data, own = (statistics.median_low(getattr(each, part) for each in times.values()) for part in ("data", "own"))
    by_data, by_own = max(times, key=lambda rank: times[rank].data), max(times, key=lambda rank: times[rank].own)
    if times[by_data].data - data > times[by_own].own - own:
        return Straggler(by_data, times[by_data].data - data, True)
    lateness = times[by_own].own - own
    return Straggler(by_own, lateness, times[by_own].data - data > lateness / 2)


def _without_waits_for(slow: Straggler, times: dict[int, Times]) -> dict[int, Times]:
    """Moves such a wait out of the others' compute time."""
    if not slow.is_data:
        return times
    late, moved = times[slow.rank], {}
    for rank, each in times.items():
        wait = max(0.0, min(each.compute - late.compute, late.data - each.data))
        moved[rank] = Times(each.data, each.shared + wait, each.compute - wait)
    return moved
