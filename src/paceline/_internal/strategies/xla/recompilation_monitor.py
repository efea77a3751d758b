"""Telling the user when XLA compiles, and why."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import cast

import torch

from paceline._internal.core.callback import BatchEvent, Callback
from paceline._internal.core.nested import tensors_in
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.runtime import process, xla

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class _Batch:
    loader: str
    shapes: Shapes
    is_short_end: bool
    compilations_before: int
    backwards_before: int

    def __str__(self) -> str:
        return ", ".join(map(str, self.shapes))


class RecompilationMonitor(Callback):
    def __init__(self) -> None:
        self._has_announced = False
        self._warnings = process.Warnings()
        self._loader_numbers: dict[int, int] = {}
        self._first_batches: dict[str, _Batch] = {}
        self._known_shapes: set[Shapes] = set()
        self._under_way: dict[int, _Batch] = {}
        self._backwards = 0

    def announce(self) -> None:
        if not self._has_announced and process.rank_info().rank == 0:
            print(
                "paceline: XLA compiles the first steps, so they are slow. Each new batch shape compiles again, so a "
                "short last batch is padded with repeats, which gather_for_metrics removes.",
                file=sys.stderr,
            )
        self._has_announced = True

    def on_batch_start(self, batch: BatchEvent) -> None:
        self.announce()
        shapes = tuple(tuple(tensor.shape) for tensor in tensors_in(batch.batch))
        is_short = batch.size < (_prepared(batch).batch_source.sharder.batch_size or 0)
        self._under_way[id(batch)] = _Batch(
            self._name(batch), shapes, is_short, xla.count_compilations(), self._backwards
        )

    def on_before_backward(self, loss: torch.Tensor) -> None:
        self._backwards += 1

    def on_batch_end(self, batch: BatchEvent) -> None:
        record = self._under_way.pop(id(batch))
        self._note_padding(batch, record)
        self._note_shapes(record)

    def _note_shapes(self, batch: _Batch) -> None:
        own_first = self._first_batches.setdefault(batch.loader, batch)
        earlier = next(iter(self._first_batches.values())) if own_first is batch else own_first
        is_new = earlier is not batch and batch.shapes not in self._known_shapes
        self._known_shapes.add(batch.shapes)
        if is_new and xla.count_compilations() > batch.compilations_before:
            source = "its first" if earlier is own_first else f"that of {earlier.loader}"
            self._warnings.once(
                f"{batch.loader} after {source}",
                f"XLA compiled again: a batch of {batch.loader} has shapes {batch}, and {source} had {earlier}. "
                + _fix(batch, earlier),
                every_process=True,
            )

    def _note_padding(self, event: BatchEvent, batch: _Batch) -> None:
        is_alone = _prepared(event).batch_source.sharder.num_processes == 1
        if self._backwards > batch.backwards_before and event.samples < event.size and is_alone:
            self._warnings.once(
                "padding in the loss",
                f"The last batch of {batch.loader} was padded from {event.samples} to {event.size} samples for XLA, "
                "and the repeats count in the loss. To train on each sample once, at the price of one more "
                "compilation, set even_batches=False or global_batch_size.",
            )

    def _name(self, event: BatchEvent) -> str:
        loader = _prepared(event)
        number = self._loader_numbers.setdefault(id(loader.progress), len(self._loader_numbers) + 1)
        return f"loader {number} (over {type(loader.dataset).__name__})"


def _prepared(event: BatchEvent) -> PreparedLoader:
    return cast(PreparedLoader, event.loader)


def _fix(batch: _Batch, earlier: _Batch) -> str:
    if [shape[1:] for shape in batch.shapes] != [shape[1:] for shape in earlier.shapes]:
        return "Pad samples to one length, as with padding='max_length', or to a few, as with pad_to_multiple_of."
    if batch.is_short_end:
        return "This short batch cannot be padded. It compiles only once; drop_last=True leaves it out."
    return "Give all batches, of all loaders, one batch size."
