"""Finding the largest micro-batch that fits a layout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from paceline._internal.planning.job import Job
from paceline._internal.planning.layouts import Layout
from paceline._internal.planning.ledger import Kind, Reading, Vector, Work
from paceline._internal.planning.pipeline import PipelineSimulation
from paceline._internal.planning.simulation import Simulation

# What a nominal device does in a second, by kind of `Work`.
SPEEDS = np.array([400e12, 200e9, 50e9])
_GUESS_TOLERANCE = 1.1


@dataclass(frozen=True)
class Outcome:
    """A layout at its largest micro-batch that fits, or else at the one that comes nearest.

    Attributes:
        peak: The bytes of each `Kind` at the fullest moment.
        work: One rank's `Work` in an optimizer step.
        parts: The micro-batches in each of the loader's batches, which only a pipeline cuts up.
    """

    layout: Layout
    micro_batch: int
    accumulation: int
    syncs_each_batch: bool
    fits: bool
    peak: Vector
    work: Vector
    parts: int

    @property
    def peak_bytes(self) -> int:
        return round(float(self.peak.sum()))

    @property
    def sent_bytes(self) -> int:
        return round(float(self.work[Work.SENT_IN_NODE] + self.work[Work.SENT_BETWEEN_NODES]))

    @property
    def cost(self) -> float:
        """A pipeline's stage also waits while the pipeline fills and drains."""
        return float((self.work / SPEEDS).sum()) * (self.parts + self.layout.pp - 1) / self.parts


class Search:
    """Estimates choose which sizes to simulate, and decide nothing else."""

    def __init__(self, job: Job, simulation: Simulation | PipelineSimulation, layout: Layout) -> None:
        self._job, self._simulation, self._layout = job, simulation, layout

    def run(self, is_quick: bool) -> Outcome:
        job, layout = self._job, self._layout
        # FSDP keeps whole gradients between batches unless it reduces each batch's.
        syncs = layout.uses_fsdp and layout.pp == 1
        sizes, room = layout.micro_batch_sizes(job), job.room * _GUESS_TOLERANCE
        first = 1 if is_quick else self._first_guess(sizes)
        best, reading = self._measure(first, syncs)
        if first > 1 and not best.fits:
            sizes.remove(first)
            best, reading = self._measure(1, syncs)
        while not (is_quick and best.fits):
            sizes = [each for each in sizes if each > best.micro_batch]
            if not (likely := [each for each in sizes if self._guess(reading, best.micro_batch, each) <= room]):
                break
            outcome, latest = self._measure(likely[-1], syncs)
            sizes = [each for each in sizes if each != likely[-1]]
            if outcome.fits:
                best, reading = outcome, latest
        if best.fits and best.syncs_each_batch and not is_quick:
            shards = min(held[Kind.GRADIENTS] for site, held in reading.held.items() if site[0] == "last forward")
            if best.peak_bytes - best.peak[Kind.GRADIENTS] + shards * layout.dp_shard * layout.cp <= room:
                outcome, _ = self._measure(best.micro_batch, syncs_each_batch=False)
                return outcome if outcome.fits else best
        return best

    def _first_guess(self, sizes: list[int]) -> int:
        """From the first step, which began without the gradients and the optimizer's state that it ended with."""
        reading = self._simulation.first_step
        most = np.max(list(reading.held.values()), axis=0)
        lasting = reading.held.get(("step", "start"), most)[Kind.GRADIENTS] + most[Kind.OPTIMIZER]
        room = self._job.room - lasting
        return max((each for each in sizes if most.any() and self._guess(reading, 1, each) <= room), default=1)

    def _guess(self, reading: Reading, known: int, size: int) -> float:
        factors = np.ones(len(Kind))
        factors[Kind.ACTIVATIONS] = size / known
        # Without accumulation no gradients wait beside the activations, so a larger batch may take less.
        factors[Kind.GRADIENTS] = self._layout.accumulation(self._job, size) * self._layout.pp > 1
        return float((np.array(list(reading.held.values())) @ factors).max())

    def _measure(self, size: int, syncs_each_batch: bool) -> tuple[Outcome, Reading]:
        count = self._layout.accumulation(self._job, size)
        reading = self._simulation.step(size, count > 1, syncs_each_batch)
        peak = max(reading.peak, self._simulation.first_step.peak, key=np.sum)
        kinds = peak.clip(0) * peak.sum() / peak.clip(0).sum()
        work = sum(each * (count - 1 if phase.startswith("earlier") else 1) for phase, each in reading.work.items())
        fits = bool(peak.sum() <= self._job.room)
        parts, syncs = self._layout.micro_batches_per_call(self._job, size), syncs_each_batch and count > 1
        return Outcome(self._layout, size, count, syncs, fits, kinds, np.asarray(work), parts), reading
