"""Finding each layout's micro-batch, and ranking the layouts."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from paceline._internal.core.errors import PacelineError, SettingError, UnsupportedError
from paceline._internal.planning.depth import Stack, fake_copy, find_stacks
from paceline._internal.planning.job import Job
from paceline._internal.planning.layouts import Layout, candidates
from paceline._internal.planning.ledger import Reading
from paceline._internal.planning.model import build_model, count_experts, transformers_model
from paceline._internal.planning.pipeline import PipelineSimulation
from paceline._internal.planning.search import Outcome, Search
from paceline._internal.planning.simulation import Run, Simulation, quietly, simulated_rank
from paceline._internal.planning.workers import in_parallel

MOST_PROCESSES = 4096
_DEPTH_TOLERANCE = 0.02

# Passes results on, given their number, and may show the progress.
Track = Callable[[Iterable[Any], int], Iterable[Any]]


@dataclass
class Plan:
    """Attributes:
    outcomes: Best first.
    refused: Why some layouts cannot train this model.
    fallback: If nothing fits, the layout that does on the fewest devices, or else the one that came nearest.
    """

    job: Job
    architecture: str
    parameters: int
    outcomes: list[Outcome]
    refused: dict[Layout, str]
    notes: list[str] = field(default_factory=list)
    fallback: Outcome | None = None


def make_plan(job: Job, track: Track = lambda results, _: results) -> Plan:
    if not candidates(job):
        raise SettingError(_batch_too_small(job))
    with quietly():
        planner = Planner(job)
        outcomes = planner.rank(track)
        if not outcomes:
            layout, reason = next(iter(planner.refused.items()))
            cause = _batch_too_small(job) if job.global_batch_size < job.num_processes else "No layout can train it."
            raise SettingError(f"{cause} {layout.name} is refused: {reason}")
        model = transformers_model(planner.model)
        plan = Plan(job, type(model).__name__, planner.parameters, outcomes, dict(planner.refused), planner.notes)
        if not outcomes[0].fits:
            plan.fallback = planner.on_more_devices(outcomes)
    return plan


class Planner:
    """Attributes:
    stacks: The lists of blocks that simulations may shorten.
    """

    def __init__(self, job: Job) -> None:
        self._job, self.model = job, build_model(job)
        self.parameters = sum(each.numel() for each in self.model.parameters())
        self.parameters += sum(each.in_features * each.out_features for each in self._quantized_layers())
        self.refused: dict[Layout, str] = {}
        self._experts = count_experts(self.model)
        self.notes = _notes_on(job, transformers_model(self.model))
        with simulated_rank(job, 1):
            try:
                whole = self._run_whole()
            except Exception as error:
                name = type(transformers_model(self.model)).__name__
                cause = f"{name} cannot be simulated on {job.seq_len} tokens: {_describe(error)}"
                raise UnsupportedError(" ".join([cause, *self.notes])) from error
            self.stacks = self._checked_stacks(whole)

    def rank(self, track: Track) -> list[Outcome]:
        """Those that fit by their cost, and then the others by their peak."""
        layouts = candidates(self._job, self._experts)
        # With and without recomputation a layout has the same mesh and shapes, which torch caches.
        pairs = [layouts[at : at + 2] for at in range(0, len(layouts), 2)]
        results = itertools.chain.from_iterable(track(in_parallel(self._try, pairs), len(pairs)))
        outcomes = [each for pair in zip(layouts, results, strict=True) if (each := self._note(*pair))]
        return sorted(outcomes, key=lambda each: (not each.fits, each.fits * round(each.cost, 9), each.peak_bytes))

    def simulation(self, layout: Layout) -> Simulation | PipelineSimulation:
        return (Simulation if layout.pp == 1 else PipelineSimulation)(self._job, self.model, self.stacks, layout)

    def _try(self, layouts: list[Layout], is_quick: bool = False) -> list[Outcome | str]:
        """They have the same sizes. One that fails here would fail in a real run too, but others may not."""
        results: list[Outcome | str] = []
        with simulated_rank(self._job, layouts[0].processes // layouts[0].pp):
            for layout in layouts:
                try:
                    results.append(Search(self._job, self.simulation(layout), layout).run(is_quick))
                except Exception as error:
                    results.append(_describe(error))
        return results

    def _note(self, layout: Layout, result: Outcome | str) -> Outcome | None:
        if isinstance(result, str):
            self.refused[layout] = result
            return None
        return result

    def on_more_devices(self, outcomes: list[Outcome]) -> Outcome:
        """Doubles the devices until a layout fits, or until all further doublings together would gain too little."""
        job, node = self._job, self._job.devices_per_node
        too_few, nearest, found = job.num_processes, outcomes[0], None
        one_sample_each = job.global_batch_size - (job.global_batch_size > node) * (job.global_batch_size % node)
        while found is None and too_few < MOST_PROCESSES:
            count = node if too_few < node else min(2 * too_few, MOST_PROCESSES)
            if too_few < one_sample_each < count:  # Beyond it, only layouts that split a sample are left.
                count = one_sample_each
            latest = self._leanest(count)
            if latest is not None and latest.fits:
                found = latest
                break
            gain = 0 if latest is None else nearest.peak_bytes - latest.peak_bytes
            nearest = latest if latest is not None and gain > 0 else nearest
            # Each doubling gains half of what the last one did, or a little more.
            if node <= too_few <= count // 2 and nearest.peak_bytes - 2 * max(gain, 0) > job.room:
                break
            too_few = count
        if found is None:
            return nearest
        counts = [each for each in range(too_few + 1, found.layout.processes) if each < node or each % node == 0]
        while counts:  # Within a node every count is tried, since one may suit tensor parallelism and the next not.
            at = 0 if counts[0] < node else len(counts) // 2
            latest = self._leanest(counts[at])
            if latest is not None and latest.fits:
                found, counts = latest, counts[:at]
            else:
                counts = counts[at + 1 :]
        return found

    def _leanest(self, count: int) -> Outcome | None:
        """Of the layouts that split a sample furthest, of plain sharding, and of the longest pipeline."""
        job = dataclasses.replace(self._job, num_processes=count)
        layouts = [each for each in candidates(job, self._experts) if each.activation_checkpointing]
        layouts.sort(key=lambda each: (each.dp_replicate, not each.shard_optimizer, -each.tp, -each.cp, -each.ep))
        works = [each for each in layouts if not self._is_known_to_fail(each)]
        kinds = [[each for each in works if each.pp == 1 and each.tp <= most] for most in (count, 1)]
        kinds.append([each for each in works if each.pp * each.tp * each.cp == 1])
        kinds.append(sorted((each for each in works if each.pp > 1), key=lambda each: -each.pp))
        tries = [each[0] for each in kinds if each]
        best = None
        for layout in dict.fromkeys(tries):
            if (outcome := self._note(layout, *self._try([layout], is_quick=True))) is None:
                return self._leanest(count)  # Now without that layout.
            best = outcome if best is None or outcome.peak_bytes < best.peak_bytes else best
            if best.fits:
                break
        return best

    def _is_known_to_fail(self, layout: Layout) -> bool:
        """A split of layers or of sequences that is refused by itself is refused beside any other."""
        refused = [each for each in self.refused if each.activation_checkpointing and each.pp == 1]
        fails_alone = any(each.cp == 1 and each.tp == layout.tp > 1 for each in refused)
        fails_alone |= any(each.tp == 1 and 1 < each.cp <= layout.cp for each in refused)
        return fails_alone or layout in self.refused

    def _quantized_layers(self) -> list[nn.Linear]:
        return [each for each in self.model.modules() if isinstance(each, nn.Linear) and not each.weight.numel()]

    def _run_whole(self) -> Reading:
        """Freezes the parts that text does not reach, such as a vision tower."""
        run = Run(self._job, fake_copy(self.model, {}), Layout())
        reading = run.step(1, accumulates=False, syncs_each_batch=False)
        idle = [name for name in run.idle if ".experts." not in name]
        if not idle:
            return reading
        for name in idle:
            self.model.get_parameter(name).requires_grad_(False)
        size = sum(self.model.get_parameter(name).numel() for name in idle)
        self.notes.append(
            f"Text alone does not reach {size:,} of the weights, such as {idle[0]}. They are counted as frozen, so "
            "freeze them in the script. Images and sound take further memory, which is not counted."
        )
        return self._run_whole()

    def _checked_stacks(self, whole: Reading) -> list[Stack]:
        """None, unless the shallow models tell what each phase of the whole one holds."""
        stacks = list(find_stacks(self.model))
        try:
            told = Simulation(self._job, self.model, stacks, Layout()).first_step if stacks else whole
        except Exception:  # Its code counts on having every block.
            return []
        for phase in {site[0] for site in whole.held}:
            peaks = [max(held.sum() for site, held in each.held.items() if site[0] == phase) for each in (whole, told)]
            if not math.isclose(*peaks, rel_tol=_DEPTH_TOLERANCE):
                return []
        return stacks


def _notes_on(job: Job, model: nn.Module) -> list[str]:
    config, notes = model.config.get_text_config(), []  # type: ignore[union-attr, operator]
    if 0 < (positions := getattr(config, "max_position_embeddings", None) or 0) < job.seq_len:
        notes.append(f"The model is made for {positions:,} positions, which is less than --seq_len.")
    if getattr(model.config, "quantization_config", None) and not job.quantization:
        notes.append("The model's files are quantised, but the plan is for plain weights. See --quantization.")
    if job.global_batch_size < job.num_processes:
        notes.append(f"{_batch_too_small(job)} The layouts above give each sample to several processes.")
    return notes


def _batch_too_small(job: Job) -> str:
    return (
        f"A global batch of {job.global_batch_size} leaves some of {job.num_processes} processes without a sample "
        "under DDP or FSDP alone. Raise --global_batch_size, or lower --num_processes."
    )


def _describe(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, PacelineError) else f"{type(error).__name__}: {text[:300]}"
