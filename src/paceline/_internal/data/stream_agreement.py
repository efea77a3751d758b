"""Streams that every rank reads whole, keeping its own part: making them the same on all, and checking that."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from paceline._internal.core.nested import leaves
from paceline._internal.data.origin import calling_statement
from paceline._internal.data.stream_inspection import sharding_marks, warn_if_self_sharded
from paceline._internal.runtime import process, rng
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.store_exchange import from_main_rank, gather_on_last, is_first_to

T = TypeVar("T")
# A few values of a sample. Labels, tokens and texts are ints, and measurements and pixels are floats.
Sketch = list[int | float]

WINDOW = 32  # Samples that are compared at a time.
_VALUES_PER_LEAF, _MOST_LEAVES = 4, 16
_END: Any = object()
_OPERATION = "the start of a stream"
_streams = itertools.count()


def with_own_generators(start: Callable[[], Iterable[T]], state: rng.RandomState) -> Iterator[T]:
    """Iterate with the global generators going on from `state`, whatever the script draws between two items.

    A generator whose state the script shares moves on for the script too, as it would without Paceline.
    """
    items = (item for _ in range(1) for item in start())
    while True:
        outside = rng.capture()
        apart = rng.differing(outside, state)
        if apart:
            rng.restore(state)
        try:
            item = next(items, _END)
        finally:
            state = rng.capture()
            if apart:
                rng.restore(state | {name: outside[name] for name in apart})
        if item is _END:
            return
        yield item


def sketching(samples: Iterable[T], every: int, sketches: list[Sketch], part: Callable[[T], Any]) -> Iterator[T]:
    """Add to `sketches` the first window of samples, and one in `every` after it."""
    for index, sample in enumerate(samples):
        if every and index // WINDOW % every == 0:
            sketches.append(_sketch(part(sample)))
        yield sample


class StreamAgreement:
    """One loader's dealings with its copies on the other ranks. No rank but the main one is ever waited for.

    Args:
        check_every: One window in so many is compared. With 0, none is.
        suspect: A stream that may shard itself, since the script has not said whether it does.
    """

    def __init__(self, check_every: int, suspect: object) -> None:
        self.check_every, self._suspect = check_every, suspect
        self._name = f"streams/{next(_streams)}"
        self._iterations: Counter[int] = Counter()
        self._by_statement: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._own_statements: set[str] = set()

    def begin(self, peers: Group, epoch: int, shard: int) -> StreamIteration:
        """The main rank may have iterated alone, so ranks pair up by the statement of the script that iterates.

        Iterations are counted within an epoch, so that one which cannot be told apart upsets no later epoch.
        """
        suspect, self._suspect = self._suspect, None
        if suspect is not None:
            marks = gather_on_last(peers, f"{self._name}/marks", (shard, sharding_marks(suspect)), peers.size)
            if marks:
                warn_if_self_sharded(suspect, marks.values(), every_process=True)
        statement = calling_statement()
        here = self._by_statement[statement]
        here[epoch] += 1
        self._iterations[epoch] += 1
        key = f"{self._name}/{epoch}.{self._iterations[epoch]}"
        place = f"{self._name}/{statement}/{len(here)}.{here[epoch]}"
        return StreamIteration(peers, self._name, key, place, functools.partial(self._main_key, peers, statement))

    def _main_key(self, peers: Group, statement: str, key: str, place: str, topic: str) -> str:
        """What rank 0 calls the iteration at this place. If it runs the loop at another line, the count decides."""
        if statement in self._own_statements:
            return key
        found = from_main_rank(peers, place, None if peers.rank else key, _OPERATION, sign=f"{key}/{topic}")
        if found is None:
            self._own_statements.add(statement)
        return found or key


class StreamIteration:
    def __init__(
        self, peers: Group, stream: str, key: str, place: str, main_key: Callable[[str, str, str], str]
    ) -> None:
        self._peers, self._stream, self._key, self._place = peers, stream, key, place
        self._main_key: Callable[[str, str, str], str] | None = main_key
        self._sketches: list[Sketch] = []
        self._windows = 0

    def main_ranks(self, topic: str, value: T) -> T:
        if self._main_key is not None:
            self._key, self._main_key = self._main_key(self._key, self._place, topic), None
        return from_main_rank(self._peers, f"{self._key}/{topic}", value, _OPERATION)

    def check(self, sketches: list[Sketch], is_end: bool = False) -> None:
        """Takes the sketches out of the list."""
        self._sketches += sketches
        sketches.clear()
        while len(self._sketches) >= WINDOW or (is_end and self._sketches):
            window, self._sketches = self._sketches[:WINDOW], self._sketches[WINDOW:]
            self._windows += 1
            # The first goes by the place, so that ranks which have paired up wrongly hear of it.
            key = self._place if self._windows == 1 else self._key
            if by_rank := gather_on_last(self._peers, f"{key}/{self._windows}", window, self._peers.size):
                self._report([rank for rank, each in by_rank.items() if are_other_samples(by_rank[0], each)])

    def _report(self, ranks: list[int]) -> None:
        if ranks and is_first_to(self._peers, f"{self._stream}/warning"):
            process.warn(
                f"Rank {ranks[0]} reads other samples from a stream than rank 0 does. Each rank keeps its part of what "
                "it reads, so samples are lost or repeated. If the stream shuffles with a generator of its own, seed "
                "that alike on all ranks, or pass dispatch_batches=True. If each rank is meant to have its own "
                "samples, use prepare_data_loader(loader, already_sharded=True).",
                every_process=True,
            )


def are_other_samples(first: Sequence[Sketch], second: Sequence[Sketch]) -> bool:
    """Augmentation changes some values of a sample, and leaves others, such as its label. Another order changes all."""
    if len(first) != len(second):
        return True
    has_discrete_difference = False
    for ours, theirs in zip(zip(*first, strict=False), zip(*second, strict=False), strict=False):
        agreement = sum(a == b for a, b in zip(ours, theirs, strict=True)) / len(ours)
        chance = sum(count**2 for count in Counter(ours).values()) / len(ours) ** 2
        if chance < 1 and agreement >= (1 + chance) / 2:
            return False
        has_discrete_difference |= agreement < 1 and isinstance(ours[0], int)
    has_moved = any(a != b and a in second for a, b in zip(first, second, strict=True))
    return has_discrete_difference or has_moved


def _sketch(sample: Any) -> Sketch:
    return [value for leaf in itertools.islice(leaves(sample), _MOST_LEAVES) for value in _values_of(leaf)]


def _values_of(leaf: Any) -> Sketch:
    if isinstance(leaf, (str, bytes)):
        return [rng.derive_seed(repr(leaf[:1000]))]
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        size, is_discrete = leaf.size, leaf.dtype.kind != "f" and leaf.dtype != np.uint8
    elif type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested:
        size = 0 if leaf.is_complex() else leaf.numel()
        is_discrete = not leaf.is_floating_point() and leaf.dtype != torch.uint8
    elif isinstance(leaf, (int, np.integer)):
        return [int(leaf)]
    else:
        return [_comparable(leaf)] if isinstance(leaf, (float, np.floating)) else []
    places = [size * (2 * index + 1) // (2 * _VALUES_PER_LEAF) for index in range(_VALUES_PER_LEAF)]
    values = leaf.reshape(-1)[places].tolist() if size else [0] * _VALUES_PER_LEAF
    return [int(each) if is_discrete else _comparable(each) for each in values]


def _comparable(value: Any) -> float:
    return 0.0 if math.isnan(value) else float(value)
