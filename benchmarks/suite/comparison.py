"""Giving the sides their turns, and summing up."""

import contextlib
import math
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.suite.sides import ROOT

TOLERANCE = 2e-3


def compare(work, rounds, hardware, place):
    """The sides take turns in a rotating order, so that a noisy machine slows all alike."""
    processes = min(work.processes, hardware.processes)
    env = os.environ | hardware.environment(processes)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    turns = {label: [] for label in work.sides}
    with tempfile.TemporaryDirectory(dir=place) as folder, contextlib.ExitStack() as stack:
        takers = [
            (label, stack.enter_context(side.started(work, processes, Path(folder).resolve(), env)))
            for label, side in work.sides.items()
        ]
        for number in range(work.warm_up + rounds):
            first = number % len(takers)
            for label, take_turn in takers[first:] + takers[:first]:
                turns[label].append(take_turn(number))
            check_agreement(work.name, number, {label: each[-1].result for label, each in turns.items()})
    seconds = {label: [turn.seconds / work.units for turn in each[work.warm_up :]] for label, each in turns.items()}
    baseline = next(iter(seconds.values()))
    sides = {
        label: {
            "seconds": quartiles(seconds[label]),
            "speed": quartiles([theirs / ours for theirs, ours in zip(baseline, seconds[label], strict=True)]),
            "peak_bytes": max(turn.peak_bytes for turn in turns[label]),
        }
        for label in turns
    }
    return {"title": work.title, "goal": work.goal, "processes": processes, "rounds": rounds, "sides": sides}


def check_agreement(name, number, results):
    first, *others = results.values()
    for other in others:
        pairs = zip(first, other, strict=False)
        if len(first) != len(other) or not all(math.isclose(a, b, abs_tol=TOLERANCE) for a, b in pairs):
            raise SystemExit(f"The sides computed different things in turn {number} of {name}: {results}")


def quartiles(values):
    return statistics.quantiles(values, n=4, method="inclusive")
