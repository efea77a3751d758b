"""Comparing a model with and without an optimisation, with one verdict for all ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from paceline._internal.optimizations.base import Decision, Optimization
from paceline._internal.optimizations.trial import margins
from paceline._internal.optimizations.trial.runs import Run, Runner, Watcher
from paceline._internal.strategies.base import Strategy

_SECONDS_OF_TIMING = 2.0
_MOST_ROUNDS = 10
# A slow step is timed once, unless that leaves the verdict to noise.
_NOISE = 0.08
_ROUNDS_IF_CLOSE = 3
LEAST_SPEEDUP = 1.02
_LEAST_SAVING = 0.05
_MOST_SLOWDOWN_FOR_MEMORY = 0.97


class TrialError(Exception):
    """A run has failed on some rank. Every rank raises this, with the same message."""


class Trials:
    """Every rank must call the same methods in the same order.

    The plain path of a comparison has the optimisations that were kept before it, since it may not fit without them.
    """

    def __init__(self, model: nn.Module, strategy: Strategy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._runner = Runner(model, strategy, args, kwargs)
        self._world = strategy.process.world
        self._margin = margins.margin_for({strategy.precision.dtype, *(each.dtype for each in model.parameters())})
        self._plain: Run | None = None

    def run(self, optimization: Optimization | None = None, *watchers: Watcher) -> Run:
        """One forward and backward pass, with the optimisation if one is given. It leaves no trace."""
        result, failure = None, None
        try:
            with _applied(optimization):
                result = self._runner.run(*watchers)
                failure = optimization.failure() if optimization else None
        except Exception as error:  # Whatever it is, the plain path can go on without the optimisation.
            failure = f"{'it' if optimization else 'a trial of the plain model'} failed with {describe(error)}"
        if (failure := self.first(failure)) or result is None:
            raise TrialError(failure)
        return result

    def first(self, finding: str | None) -> str | None:
        """The finding of the lowest rank that has one."""
        return next(filter(None, self._world.all_gather_object("optimize", finding)), None)

    def largest(self, value: float) -> float:
        return max(self._world.all_gather_object("optimize", value))

    def start_from_current(self) -> None:
        """An optimisation has been kept, and is now a part of the plain path."""
        self._plain = None

    def run_as_plain(self, optimization: Optimization) -> None:
        """For an optimisation that so far only watches. The run serves the next comparison too."""
        self._plain = self.run(optimization)

    def compare(self, optimization: Optimization, rounds_more: bool = False) -> Decision:
        """Keep it if it agrees, and is faster or smaller. `rounds_more` allows it the margin of 16-bit types."""
        plain = self._plain = self._plain or self.run()
        if self.first(None if margins.is_finite(plain.gradients) else "yes"):
            return Decision(False, "the plain path's own gradients are not finite on the first batch")
        other = self.run(optimization)
        margin = margins.REDUCED_PRECISION if rounds_more else self._margin
        difference = self.largest(margins.distance(plain.gradients, other.gradients))
        pairs = (plain.outputs, plain.gradients), (other.outputs, other.gradients)
        if fault := self.first(margins.disagreement(*pairs, margin)):
            return Decision(False, fault, difference=difference)
        speedup, plain_bytes, other_bytes = self._measure(optimization, plain.seconds)
        saved = plain_bytes - other_bytes
        is_smaller = saved > _LEAST_SAVING * plain_bytes and speedup >= _MOST_SLOWDOWN_FOR_MEMORY
        kept = speedup >= LEAST_SPEEDUP or is_smaller
        if kept and rounds_more:
            self._margin = margin
        reason = f"forward and backward are {speedup:.2f} times as fast" + ("" if kept else ", which is no gain")
        return Decision(kept, reason, speedup, saved if plain_bytes else None, difference)

    def _measure(self, optimization: Optimization, seconds: float) -> tuple[float, int, int]:
        """The two take turns, so that a busy moment slows both. The slowest rank's best time counts."""
        rounds = min(max(round(_SECONDS_OF_TIMING / 2 / self.largest(seconds)), 1), _MOST_ROUNDS)
        plain, other = [], []
        for done in range(1, max(rounds, _ROUNDS_IF_CLOSE) + 1):
            plain.append(self.run())
            other.append(self.run(optimization))
            plain_time, other_time = (self.largest(min(run.seconds for run in runs)) for runs in (plain, other))
            if done >= rounds and abs(plain_time / other_time - LEAST_SPEEDUP) > _NOISE:
                break
        plain_bytes, other_bytes = (int(self.largest(runs[-1].held_bytes or 0)) for runs in (plain, other))
        return plain_time / other_time, plain_bytes, other_bytes


def describe(error: BaseException) -> str:
    """Short enough for a table."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}".rstrip(". :")


@contextlib.contextmanager
def _applied(optimization: Optimization | None) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if optimization is not None:
            undo.callback(optimization.remove)
            optimization.apply()
        yield
