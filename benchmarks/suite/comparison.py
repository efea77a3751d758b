"""Giving the sides their turns, and summing up."""

import contextlib
import math
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.suite.sides import SideError


def compare(benchmark, rounds, hardware, parent):
    """Sides that fit in memory together alternate, so that noise slows all alike. Others run one after another."""
    ranks, labels = min(benchmark.ranks, hardware.ranks), list(benchmark.sides)
    env = os.environ | hardware.environment(ranks)
    alternate = hardware.has_room_for(benchmark.gigabytes * len(labels))
    turns, problems = {}, []
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        for group in [labels] if alternate else [[label] for label in labels]:
            with contextlib.ExitStack() as stack:
                started = (
                    benchmark.sides[label].started(benchmark, ranks, Path(folder).resolve(), env) for label in group
                )
                sides = dict(zip(group, map(stack.enter_context, started), strict=True))
                turns |= _take_turns(sides, benchmark.warm_up + rounds, problems)
    problems += disagreements(
        {label: [turn.result for turn in each] for label, each in turns.items()}, benchmark.tolerance
    )
    timed = {label: each[benchmark.warm_up :] for label, each in turns.items()}
    result = {"title": benchmark.title, "ranks": ranks, "rounds": rounds, "alternated": alternate, "problems": problems}
    result["sides"] = {
        label: _summary(each, next(iter(timed.values())), benchmark.units) for label, each in timed.items()
    }
    for label, side in result["sides"].items():
        side["warm_up_seconds"] = sum(turn.seconds for turn in turns[label][: benchmark.warm_up])
    if benchmark.target and hardware.gpus:
        other, most = benchmark.target
        ratio = (
            statistics.median(_ratios(timed["Paceline"], timed[other])) if {"Paceline", other} <= set(timed) else None
        )
        result["target"] = {"side": other, "at_most": most, "measured": ratio}
    return result


def disagreements(results, tolerance):
    """`results` has each side's numbers for each turn. A side that only copies bytes gives None."""
    computed = [(label, each) for label, each in results.items() if each[0] is not None]
    found = []
    for label, each in computed[1:]:
        first, expected = computed[0]
        for number, (ours, theirs) in enumerate(zip(each, expected, strict=True)):
            pairs = zip(ours, theirs, strict=False)
            if len(ours) != len(theirs) or not all(math.isclose(*pair, abs_tol=tolerance) for pair in pairs):
                found.append(f"{label} computed {ours} in turn {number}, and {first} computed {theirs}.")
                break
    return found


def _take_turns(sides, count, problems):
    """The turns of each side that got through all of them. The order rotates from round to round."""
    turns = {label: [] for label in sides}

    def attempt(label, action, *arguments):
        try:
            return action(*arguments)
        except SideError as error:
            problems.append(f"{label} failed:\n{error}")
            del turns[label]

    for label, side in sides.items():
        attempt(label, side.wait_until_ready)
    for number in range(count):
        order = list(turns)
        first = number % max(1, len(order))
        for label in order[first:] + order[:first]:
            if turn := attempt(label, sides[label].take_turn, number):
                turns[label].append(turn)
    return turns


def _summary(turns, baseline, units):
    summary = {
        "seconds": _quartiles([turn.seconds / units for turn in turns]),
        "speedup": _quartiles(_ratios(baseline, turns)),
        "peak_bytes": max(turn.peak_bytes for turn in turns),
    }
    return summary | ({"bytes": turns[0].bytes_per_unit} if turns[0].bytes_per_unit else {})


def _ratios(these, those):
    return [this.seconds / that.seconds for this, that in zip(these, those, strict=True)]


def _quartiles(values):
    return statistics.quantiles(values, n=4, method="inclusive")
