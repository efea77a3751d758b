"""Cutting and joining collated batches by sample."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from paceline._internal.core.errors import UsageError
from paceline._internal.core.nested import children, is_container, is_namedtuple, leaves, rebuild
from paceline._internal.data.sharding import BatchSharder, RankBatch, SourceBatch

_ARRAYS = (torch.Tensor, np.ndarray)


class IndivisibleError(UsageError):
    """A batch is not laid out as one row per sample."""


def count_rows(batch: Any) -> int:
    """The number of samples in a batch whose making was not seen."""
    for leaf in leaves(batch):
        if isinstance(leaf, _ARRAYS) and leaf.ndim:
            return len(leaf)
    if isinstance(batch, Mapping):
        return max(map(count_rows, batch.values()), default=1)
    return len(batch) if isinstance(batch, (list, tuple)) else 1


def take_rows(sources: list[SourceBatch], rows: list[tuple[int, int]]) -> Any:
    """A batch made of the given (source, row) pairs."""
    used = sorted({source for source, _ in rows})
    size = sources[used[0]].size

    def take(nodes: dict[int, Any]) -> Any:
        first = nodes[used[0]]
        if not is_container(first) and not (isinstance(first, _ARRAYS) and first.ndim):
            if first is None or isinstance(first, (str, int, float)):
                return first
            raise IndivisibleError(f"it holds a {type(first).__name__} that has no rows")
        if is_container(first) and not _lists_samples(first, size):
            if any(len(node) != len(first) for node in nodes.values()):
                raise IndivisibleError("its batches differ in structure")
            keys = first.keys() if isinstance(first, Mapping) else range(len(first))
            return rebuild(first, [take({source: node[key] for source, node in nodes.items()}) for key in keys])
        if any(len(node) != sources[source].size for source, node in nodes.items()):
            raise IndivisibleError(f"a batch of {size} samples holds a value of length {len(first)}")
        picked = [nodes[source][row] for source, row in rows]
        if is_container(first):
            return rebuild(first, picked)
        if len({node.shape[1:] for node in nodes.values()}) > 1:
            raise IndivisibleError("its batches differ in shape")
        return torch.stack(picked) if isinstance(first, torch.Tensor) else np.array(picked, dtype=first.dtype)

    return take({source: sources[source].content for source in used})


def _lists_samples(container: Any, size: int) -> bool:
    """Whether the items of a container are samples, rather than fields."""
    if isinstance(container, Mapping) or is_namedtuple(container) or len(container) != size:
        return False
    # torch's default collation makes a field of numbers a tensor, and a field of strings a tuple.
    return not all(
        isinstance(child, (*_ARRAYS, tuple, Mapping)) and _has_rows(child, size) for child in children(container)
    )


def _has_rows(node: Any, size: int) -> bool:
    if isinstance(node, Mapping):
        return all(_has_rows(value, size) for value in node.values())
    if isinstance(node, _ARRAYS):
        return node.ndim > 0 and len(node) == size
    return isinstance(node, (list, tuple)) and (len(node) == size or all(_has_rows(item, size) for item in node))


class CollatedBatchSharder(BatchSharder):
    """Shards batches that are already collated. A short last round is cut afresh into equal parts."""

    def fill(self, group: list[SourceBatch], head: list[SourceBatch]) -> list[RankBatch] | None:
        try:
            return self._equal_parts(group, head, pad=True)
        except IndivisibleError:
            return None

    def cut(self, batch: SourceBatch, head: list[SourceBatch], pad: bool) -> list[RankBatch]:
        try:
            try:
                return self._equal_parts([batch], head, pad)
            except IndivisibleError:
                # The first batch may be padded to another length than this one.
                return self._equal_parts([batch], [batch], pad)
        except IndivisibleError as error:
            raise UsageError(
                f"split_batches=True cannot cut this loader's batches, because {error}. "
                "Pass dispatch_batches=False, which shards samples before they are collated."
            ) from None

    def _equal_parts(self, group: list[SourceBatch], head: list[SourceBatch], pad: bool) -> list[RankBatch]:
        sources = [*group, *head]
        rows = [(source, row) for source, batch in enumerate(sources) for row in range(batch.size)]
        real = sum(batch.size for batch in group)
        size = math.ceil(real / self.num_processes)
        padding = itertools.islice(itertools.cycle(rows[real:]), size * self.num_processes - real if pad else 0)
        rows = [*rows[:real], *padding]
        return [
            RankBatch(take_rows(sources, part), len(part), max(0, min(size, real - start)))
            for start in range(0, len(rows), size)
            for part in [rows[start : start + size]]
        ]
