"""Which rank gets which batch. Pure logic: nothing is loaded here, and nothing is sent."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline._internal.core.errors import SettingError
from paceline._internal.data.batch_info import BatchInfo, InfoAndBatch, Snapshot, StepPosition


class SourceBatch(NamedTuple):
    """One batch of the unprepared loader: its indices, its samples, or the collated result."""

    content: Any
    size: int
    position: int
    snapshot: Snapshot | None = None


class RankBatch(NamedTuple):
    """What one rank gets."""

    content: Any
    size: int
    real: int


@dataclass(slots=True)
class GlobalBatch:
    """A part for each rank. Ranks beyond the parts repeat the last one, as padding batches."""

    parts: list[RankBatch]
    first: int
    last: SourceBatch
    padding_on_demand: bool = False
    step: StepPosition | None = None

    def for_rank(self, rank: int, ranks: int) -> InfoAndBatch:
        index = min(rank, len(self.parts) - 1)
        part, is_padding = self.parts[index], index != rank
        info = BatchInfo(
            size=part.size,
            real=0 if is_padding else part.real,
            position=self.first + index,
            after=self.last.position + 1,
            round_real=sum(part.real for part in self.parts),
            is_padding=is_padding,
            round_has_padding=len(self.parts) < ranks,
            padding_on_demand=self.padding_on_demand and len(self.parts) < ranks,
            step=self.step,
            snapshot=self.last.snapshot if self.step is None or self.step.is_ending else None,
        )
        return info, part.content


def source_batches(batches: Iterable[Any]) -> Iterator[SourceBatch]:
    return (SourceBatch(batch, len(batch), position) for position, batch in enumerate(batches))


def chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


class BatchSharder:
    """Shards batches that are lists. The attributes are read at each iteration, since Trainer overwrites some.

    Attributes:
        batch_size: The size of a full batch, or `None` if sizes vary.
        step_samples: `global_batch_size`, to shard one optimizer step at a time.
        pads: False to keep ranks in step by padding batches alone, so that no batch mixes real and repeated samples.
        pads_alone: Pad the last batch even on one rank, for a device that compiles each shape.
    """

    pads_alone = False

    def __init__(
        self,
        num_processes: int = 1,
        process_index: int = 0,
        batch_size: int | None = None,
        drop_last: bool = False,
        split_batches: bool = False,
        even_batches: bool = True,
    ) -> None:
        if not 0 <= process_index < num_processes:
            raise SettingError(f"process_index is {process_index}, but it must be below num_processes={num_processes}.")
        if split_batches and num_processes > 1 and (batch_size or 0) % num_processes:
            raise SettingError(
                f"split_batches=True cuts each batch into {num_processes} equal parts, but the loader's batch size is "
                f"{batch_size}. Use a multiple of {num_processes}, or global_batch_size instead."
            )
        self.num_processes = num_processes
        self.process_index = process_index
        self.batch_size: Any = batch_size
        self.drop_last = drop_last
        self.split_batches = split_batches
        self.even_batches = even_batches
        self.step_samples: int | None = None
        self.pads = True

    @property
    def batches_per_round(self) -> int:
        return 1 if self.split_batches else self.num_processes

    @property
    def batches_per_step(self) -> int | None:
        """None without `global_batch_size`, and where sizes vary."""
        return self.step_samples // self.batch_size if self.step_samples and self.batch_size else None

    def shard_batches(self, batches: Iterable[SourceBatch], pad: bool = True) -> Iterator[InfoAndBatch]:
        """This rank's shard."""
        return (each.for_rank(self.process_index, self.num_processes) for each in self.rounds(batches, pad))

    def rounds(
        self, batches: Iterable[SourceBatch], pad: bool = True, head: list[SourceBatch] | None = None
    ) -> Iterator[GlobalBatch]:
        """Every rank's shard. Padding comes from `head`, or the first batches. `pad=False` is for evaluation."""
        if self.step_samples is not None and pad:
            return self._step_rounds(batches)
        if self.num_processes == 1 and not (self.pads_alone and self.batch_size):
            return (_whole([batch]) for batch in batches)
        pad = pad and self.pads
        make_rounds = self._split_rounds if self.split_batches else self._whole_rounds
        return make_rounds(iter(batches), pad and self.even_batches, pad and not self.even_batches, head or [])

    def steps(self, batches: Iterable[SourceBatch]) -> Iterator[list[SourceBatch]]:
        """The batches of each optimizer step. Where sizes vary, a step ends once it has enough samples."""
        if self.batches_per_step is not None:
            yield from chunks(batches, self.batches_per_step)
            return
        step: list[SourceBatch] = []
        samples = 0
        for batch in batches:
            step.append(batch)
            samples += batch.size
            if samples >= (self.step_samples or 0):
                yield step
                step, samples = [], 0
        if step:
            yield step

    def count(self, batches: int, last_size: int | None = None) -> int:
        """How many batches this rank gets, out of `batches`."""
        ranks = self.num_processes
        if self.batches_per_step is not None:
            steps, rest = divmod(batches, self.batches_per_step)
            return steps * math.ceil(self.batches_per_step / ranks) + math.ceil(rest / ranks)
        ragged = self.pads and not self.even_batches
        if self.split_batches and ranks > 1:
            return batches - bool(ragged and last_size and last_size <= self.process_index * self._part_size)
        rounds, rest = divmod(batches, ranks)
        if self.drop_last and self.pads:
            return rounds
        return rounds + (rest > (self.process_index if ragged else 0))

    def fill(self, group: list[SourceBatch], head: list[SourceBatch]) -> list[RankBatch] | None:
        """Equal parts for all ranks from a short last round. None if it cannot be padded."""
        if self.batch_size is None:
            repeats = itertools.islice(itertools.cycle(head), self.num_processes - len(group))
            return _whole(group).parts + [RankBatch(batch.content, batch.size, 0) for batch in repeats]
        samples = itertools.cycle([sample for batch in head for sample in batch.content])
        contents = [batch.content for batch in group] + [[]] * (self.num_processes - len(group))
        parts = _whole(group[:-1]).parts if len(group) > 1 else []
        for content in contents[len(parts) :]:
            padded = [*content, *itertools.islice(samples, max(0, self.batch_size - len(content)))]
            parts.append(RankBatch(padded, len(padded), len(content)))
        return parts

    def cut(self, batch: SourceBatch, head: list[SourceBatch], pad: bool) -> list[RankBatch]:
        """One batch as a part for each rank."""
        size = self._part_size if batch.size <= (self.batch_size or 0) else math.ceil(batch.size / self.num_processes)
        samples = list(batch.content)
        if pad:
            samples += itertools.islice(itertools.cycle(head[0].content), size * self.num_processes - batch.size)
        return [
            RankBatch(part, len(part), max(0, min(size, batch.size - index * size)))
            for index, part in enumerate(chunks(samples, size))
        ]

    @property
    def _part_size(self) -> int:
        return int(self.batch_size // self.num_processes)

    def _step_rounds(self, batches: Iterable[SourceBatch]) -> Iterator[GlobalBatch]:
        for step in self.steps(batches):
            groups = list(chunks(step, self.num_processes))
            samples = sum(batch.size for batch in step)
            for index, group in enumerate(groups):
                global_batch = _whole(group)
                global_batch.step = StepPosition(step[0].position, samples, index, len(groups))
                yield global_batch

    def _whole_rounds(
        self, batches: Iterator[SourceBatch], pad: bool, ragged: bool, head: list[SourceBatch]
    ) -> Iterator[GlobalBatch]:
        ahead: list[SourceBatch] = []
        while group := ahead + list(itertools.islice(batches, self.num_processes - len(ahead))):
            head = head or group
            lacks_batches = len(group) < self.num_processes
            ends_short = group[-1].size < (self.batch_size or 0)
            # A short batch is padded only if it is the very last.
            ahead = list(itertools.islice(batches, 1)) if ends_short and not lacks_batches else []
            if lacks_batches and self.drop_last and (pad or ragged):
                return
            global_batch = _whole(group)
            global_batch.padding_on_demand = ragged
            if pad and (lacks_batches or (ends_short and not ahead)):
                global_batch.parts = self.fill(group, head) or global_batch.parts
            yield global_batch

    def _split_rounds(
        self, batches: Iterator[SourceBatch], pad: bool, ragged: bool, head: list[SourceBatch]
    ) -> Iterator[GlobalBatch]:
        for batch in batches:
            head = head or [batch]
            yield GlobalBatch(self.cut(batch, head, pad), batch.position, batch, padding_on_demand=ragged)


def _whole(group: list[SourceBatch]) -> GlobalBatch:
    return GlobalBatch(
        [RankBatch(batch.content, batch.size, batch.size) for batch in group], group[0].position, group[-1]
    )
