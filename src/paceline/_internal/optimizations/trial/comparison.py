"""Comparing a model with and without an optimisation, with one verdict for all ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from paceline._internal.optimizations.base import Decision, Optimization
from paceline._internal.optimizations.trial import margins
from paceline._internal.optimizations.trial.lockstep import Lockstep
from paceline._internal.optimizations.trial.runs import Run, Runner, Watcher
from paceline._internal.strategies.base import Strategy
from paceline._internal.strategies.unwrap import fsdp_units

_SECONDS_OF_TIMING = 2.0
_MOST_ROUNDS = 10
# A slow step is timed once, unless that leaves the verdict to noise.
_NOISE, _NOISE_OF_A_SLOW_STEP = 0.08, 0.03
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
        self._types = margins.types_in_use(model, strategy)
        self._plain: Run | None = None
        self._is_sharded = bool(fsdp_units(model))

    def run(self, optimization: Optimization | None = None, *watchers: Watcher, is_timed: bool = False) -> Run:
        """One forward and backward pass, with the optimisation if one is given. It leaves no trace."""
        result, failure, lockstep = None, None, Lockstep(lambda: self.first(None))
        # Votes would distort a time, and what is timed has run before.
        watching = lockstep.watching if self._is_sharded and not is_timed else contextlib.nullcontext
        try:
            with watching(), _applied(optimization):
                result = self._runner.run(*watchers)
                failure = optimization.failure() if optimization else None
        except Exception as error:  # Whatever it is, the plain path can go on without the optimisation.
            failure = f"{'it' if optimization else 'a trial of the plain model'} failed with {describe(error)}"
        if (failure := lockstep.failure or self.first(failure)) or result is None:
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
        types = self._types | {torch.float16 if rounds_more else None}
        difference = self.largest(margins.distance(plain.gradients, other.gradients))
        if fault := self._disagreement(plain, other, types):
            return Decision(False, fault, difference=difference)
        speedup, plain_bytes, other_bytes = self._measure(optimization, plain.seconds)
        saved = plain_bytes - other_bytes
        is_smaller = saved > _LEAST_SAVING * plain_bytes and speedup >= _MOST_SLOWDOWN_FOR_MEMORY
        kept = speedup >= LEAST_SPEEDUP or is_smaller
        if kept:
            self._types = types
        reason = f"forward and backward are {speedup:.2f} times as fast" + ("" if kept else ", which is no gain")
        return Decision(kept, reason, speedup, saved if plain_bytes else None, difference)

    def _disagreement(self, plain: Run, other: Run, types: set[torch.dtype | None]) -> str | None:
        """A deep network with BatchNorm, such as ResNet-50, magnifies rounding beyond any fixed margin."""
        compare = functools.partial(margins.disagreement, plain.result, other.result, margins.margin_for(types))
        if not self.first(compare()):
            return None
        rounded = self.run(None, lambda: self._runner.rounding_inputs(margins.unit_of_rounding(types)))
        return self.first(compare(rounded.result))

    def _measure(self, optimization: Optimization, seconds: float) -> tuple[float, int, int]:
        """The two take turns, so that a busy moment slows both. The slowest rank's best time counts."""
        rounds = min(max(round(_SECONDS_OF_TIMING / 2 / self.largest(seconds)), 1), _MOST_ROUNDS)
        plain, other, noise = [], [], _NOISE if rounds > 1 else _NOISE_OF_A_SLOW_STEP
        for done in range(1, max(rounds, _ROUNDS_IF_CLOSE) + 1):
            plain.append(self.run(is_timed=True))
            other.append(self.run(optimization, is_timed=True))
            plain_time, other_time = (self.largest(min(run.seconds for run in runs)) for runs in (plain, other))
            if done >= rounds and abs(plain_time / other_time - LEAST_SPEEDUP) > noise:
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
