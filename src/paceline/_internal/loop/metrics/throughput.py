"""Bringing the ranks' measurements together."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.loop.metrics import devices
from paceline._internal.loop.metrics.flops import FlopCounter
from paceline._internal.loop.metrics.meter import StepMeter, Totals
from paceline._internal.loop.metrics.summary import RankFigures, Times, diagnose, summarise
from paceline._internal.runtime import process

_STEPS_BEFORE_A_WARNING, _STEPS_TO_JUDGE, _SLOWEST_LEFT_OUT = 5, 20, 2


class Reading(NamedTuple):
    figures: dict[str, Any]
    times: dict[int, Times]
    ranks: list[RankFigures]
    warnings: dict[str, str]


class Throughput:
    """One Accelerator's measurements, for the script and for the reports.

    Args:
        peak_flops: The user's figure for this rank's device.
        may_watch: Whether FLOPs may be counted by watching a step's operators.
    """

    def __init__(self, loop: StepCoordinator, peak_flops: float | None, may_watch: bool) -> None:
        self.loop, self._peak_flops, self._may_watch = loop, peak_flops, may_watch
        self._warnings = process.Warnings()
        self.meter = StepMeter(loop, loop.strategy.process.device)
        loop.callbacks.add(self.meter)
        if peak_flops is not None:
            self.count_flops()

    def count_flops(self) -> None:
        """From now on, if there is a peak to compare them with."""
        device = self.loop.strategy.process.device
        if self.meter.flops is None and (self._peak_flops or devices.peak_flops(devices.device_name(device), "half")):
            self.meter.flops = FlopCounter(self.loop.prepared.models, self._may_watch and device.type != "xla")

    def read(self, reader: str) -> Reading:
        """The steps since this reader's last call. All ranks must call it, but none waits for its device."""
        strategy = self.loop.strategy
        world = strategy.process.world
        ranks = world.all_gather_object("throughput", self._own_figures(self.meter.take(reader)))
        self.count_flops()
        warnings = diagnose(ranks)
        for kind, message in warnings.items():
            self._warnings.once(kind, message)
        return Reading(*summarise(ranks, world.size > 1 and self._forward_hides_waits()), ranks, warnings)

    def _forward_hides_waits(self) -> bool:
        strategy = self.loop.strategy
        layout = strategy.options.parallelism_config
        if strategy.data_group.size < strategy.process.world.size or (layout is not None and layout.ep_enabled):
            return True
        return strategy.state_layout != "replicated" and not self.meter.sees_gathers

    def _own_figures(self, totals: Totals) -> RankFigures:
        strategy, steps = self.loop.strategy, totals.steps
        usual, uncertainty = self._usual_times(steps)
        figures = RankFigures(
            strategy.data_group.rank,
            usual=usual,
            uncertainty=uncertainty,
            memory=devices.peak_memory(strategy.process.device),
            loss=totals.loss,
            losses=totals.losses,
            steps=steps,
        )
        if not steps:
            return figures
        flops = self._flops_per_step(totals)
        return figures._replace(
            times=Times.mean(totals.seconds, totals.data, totals.shared, steps),
            samples=totals.samples / steps if totals.fetches else None,
            tokens=None if totals.tokens is None else totals.tokens / steps,
            flops=flops,
            peak_flops=flops and self._peak(),
        )

    def _usual_times(self, new_steps: int) -> tuple[Times | None, float]:
        if len(self.meter.recent) < _STEPS_BEFORE_A_WARNING:
            return None, 0.0
        steps = np.array(sorted(list(self.meter.recent)[-max(new_steps, _STEPS_TO_JUDGE) :])[:-_SLOWEST_LEFT_OUT])
        seconds, data, shared = steps.sum(0).tolist()
        spread = float(np.std(steps[:, 0] - steps[:, 1] - steps[:, 2], ddof=1))
        return Times.mean(seconds, data, shared, len(steps)), spread / math.sqrt(len(steps))

    def _flops_per_step(self, totals: Totals) -> float | None:
        strategy, counter = self.loop.strategy, self.meter.flops
        if counter is None or totals.terms is None:
            return None
        ranks_per_batch = strategy.process.world.size / strategy.data_group.size
        flops = counter.estimate(totals.terms, ranks_per_batch, is_text=totals.tokens is not None)
        return flops and flops / totals.steps_with_terms

    def _peak(self) -> float | None:
        strategy = self.loop.strategy
        if self._peak_flops is not None:
            return self._peak_flops
        kind = devices.kind_of_arithmetic(strategy.precision.mode, self.loop.prepared.models)
        return devices.peak_flops(devices.device_name(strategy.process.device), kind)
