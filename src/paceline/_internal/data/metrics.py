"""Gathering a batch's results so that every real sample appears once, in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline._internal.core.errors import CollectiveError
from paceline._internal.core.nested import is_container, is_namedtuple, leaves, rebuild, tensors_in
from paceline._internal.data.batch_info import BatchInfo
from paceline._internal.runtime.distributed.collectives import BatchMark, exchange_at, gather_rows, layout_of
from paceline._internal.runtime.distributed.group import Group, describe_by_rank

_ARRAYS = (torch.Tensor, np.ndarray)


@dataclass
class _Leaf:
    """One value to merge. `rows` is what this rank contributes; a tensor's stay here and travel separately."""

    kind: str
    path: str
    rows: Any


class MetricGathering:
    """One call of `gather_for_metrics`. Each rank drops its own repeats, and then the rest is joined.

    Attributes:
        untrimmed: Paths of values that mix real and repeated samples in a way that cannot be undone.
        lengths: The lengths of the values that were passed.
    """

    def __init__(self, group: Group, info: BatchInfo | None, full_size: int | None, as_objects: bool) -> None:
        self._group = group
        self._info = info
        self._full_size = full_size
        self._as_objects = as_objects and group.size > 1
        self._lists_are_samples = as_objects
        self._leaves: list[_Leaf] = []
        self.untrimmed: list[str] = []
        self.lengths: set[int] = set()

    def gather(self, data: Any, batch: BatchMark | None) -> Any:
        self._collect(data, "the input")
        self._leaves.sort(key=lambda leaf: leaf.path)  # Ranks may have their keys in different orders.
        note = [(leaf.kind, leaf.path, self._describe(leaf)) for leaf in self._leaves]
        reports = exchange_at(self._group, "gather_for_metrics", batch, (note, self.untrimmed))
        notes = [note for note, _ in reports]
        self.untrimmed = sorted({path for _, paths in reports for path in paths})
        outlines = [", ".join(f"{path} ({kind})" for kind, path, _ in note) for note in notes]
        if len(set(outlines)) > 1:
            raise CollectiveError(
                f"gather_for_metrics got different structures: {describe_by_rank(outlines)}. "
                "Pass the same keys and kinds of value on every rank."
            )
        by_path = [{path: content for _, path, content in note} for note in notes]
        merged = {leaf.path: self._merge(leaf, [each[leaf.path] for each in by_path]) for leaf in self._leaves}
        return self._assemble(data, "the input", merged)

    def _collect(self, node: Any, path: str) -> None:
        if self._has_fields(node):
            for key, child in _entries(node):
                self._collect(child, f"{path}[{key!r}]")
        elif isinstance(node, torch.Tensor) and self._as_objects:
            self._leaves.append(_Leaf("list", path, [row.clone() for row in self._rows(node, path)]))
        elif isinstance(node, torch.Tensor):
            is_lone_scalar = node.ndim == 0 and self._group.size == 1
            self._leaves.append(_Leaf("tensor", path, node if is_lone_scalar else self._rows(node, path)))
        elif isinstance(node, np.ndarray):
            self._leaves.append(_Leaf("array", path, self._rows(node, path)))
        elif isinstance(node, (list, tuple)):
            self._leaves.append(_Leaf("list", path, list(self._rows(node, path))))
        else:
            is_repeat = self._info is not None and not self._info.real
            self._leaves.append(_Leaf("item", path, [] if is_repeat else [node]))

    def _has_fields(self, node: Any) -> bool:
        """Whether a container's items are separate results, rather than one result per sample."""
        if isinstance(node, Mapping) or is_namedtuple(node):
            return True
        if not isinstance(node, (list, tuple)) or not node or self._lists_are_samples:
            return False
        if isinstance(node, tuple):
            return len(set(map(type, node))) > 1 or is_container(node[0]) or isinstance(node[0], _ARRAYS)
        if self._holds_one_record_per_sample(node):
            return False
        if any(isinstance(item, torch.Tensor) for item in node):
            return True
        found = list(leaves(node))
        return bool(found) and all(isinstance(leaf, torch.Tensor) for leaf in found)

    def _holds_one_record_per_sample(self, items: list[Any]) -> bool:
        """As the targets of object detection do."""
        size = self._info and self._info.size
        is_records = len(items) == size and all(isinstance(item, Mapping) for item in items)
        return is_records and any(tensor.shape[:1] != (size,) for tensor in tensors_in(items))

    def _rows(self, values: Any, path: str) -> Any:
        is_scalar = isinstance(values, _ARRAYS) and values.ndim == 0
        if is_scalar:
            values = values[None]
        else:
            self.lengths.add(len(values))
        info = self._info
        if info is None:
            return values
        if not info.real or len(values) == info.size or self._is_repeated_loss(values):
            return values if info.real == len(values) else values[: info.real]
        if info.real < info.size:
            self.untrimmed.append(path)
        return values

    def _is_repeated_loss(self, values: Any) -> bool:
        """Scripts weigh a batch's loss by `loss.repeat(batch_size)`, also when the last batch is shorter."""
        assert self._info is not None
        return (
            isinstance(values, torch.Tensor)
            and values.is_floating_point()
            and values.shape == (self._full_size,)
            and len(values) > self._info.size
            and bool(torch.isclose(values, values[0], rtol=0, atol=0, equal_nan=True).all())
        )

    def _merge(self, leaf: _Leaf, parts: list[Any]) -> Any:
        if leaf.kind == "tensor":
            return leaf.rows if self._group.size == 1 else gather_rows(self._group, leaf.rows, parts)
        if leaf.kind == "array":
            filled = [part for part in parts if len(part)] or parts[:1]
            if len({part.shape[1:] for part in filled}) > 1:
                shapes = describe_by_rank([part.shape for part in parts])
                raise CollectiveError(f"Cannot join {leaf.path}: {shapes}. Only the first dimension may differ.")
            return np.concatenate(filled)
        items = [item for part in parts for item in part]
        return None if leaf.kind == "item" and all(item is None for item in items) else items

    def _describe(self, leaf: _Leaf) -> Any:
        if leaf.kind == "tensor":
            return layout_of(leaf.rows, enclose=self._group.size > 1)
        return leaf.rows

    def _assemble(self, node: Any, path: str, merged: dict[str, Any]) -> Any:
        if not self._has_fields(node):
            return merged[path]
        return rebuild(node, [self._assemble(child, f"{path}[{key!r}]", merged) for key, child in _entries(node)])


def _entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)
