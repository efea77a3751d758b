"""Counting what a simulated rank holds, computes and sends."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.core.torch_private.fake_group import Traffic
from paceline._internal.core.torch_private.gpu_kernels import workspace

Vector = NDArray[np.float64]
# The phase, an operator in it, and perhaps the shape of its result.
Site = tuple[Hashable, ...]


class Kind(enum.IntEnum):
    WEIGHTS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3


class Work(enum.IntEnum):
    FLOPS = 0
    SENT_IN_NODE = 1
    SENT_BETWEEN_NODES = 2


# FSDP's buffers are known by the operators that fill them.
_FILLS = {"fsdp::all_gather_copy_in": Kind.WEIGHTS, "fsdp::chunk_cat": Kind.GRADIENTS}


@dataclass
class Reading:
    """Of one step.

    Attributes:
        held: The bytes of each `Kind`, at the fullest moment of each site.
        work: Each kind of `Work`, by phase.
    """

    held: dict[Site, Vector]
    work: dict[str, Vector]

    @property
    def peak(self) -> Vector:
        return max(self.held.values(), key=np.sum)

    def extended(self, deeper: Sequence[tuple[Reading, float]]) -> Reading:
        """For a model that has, so many times over, the blocks that each of the deeper ones has beyond this one's.

        The peak moves from site to site as a model grows, so each site is extended by itself.
        """

        def extend(own: dict[Any, Vector], others: list[dict[Any, Vector]]) -> dict[Any, Vector]:
            return {
                key: value + sum((each[key] - value) * times for each, (_, times) in zip(others, deeper, strict=True))
                for key, value in own.items()
                if all(key in each for each in others)
            }

        readings = [each for each, _ in deeper]
        held = extend(self.held, [each.held for each in readings])
        return Reading(held, extend(self.work, [each.work for each in readings]))


@dataclass(eq=False, slots=True)
class _Allocation:
    kind: Kind
    size: int = 0
    storage: Any = None


class Ledger:
    """Observes fake tensors. An allocation may learn its kind later, as a gradient does."""

    def __init__(self, devices_per_node: int, has_workspaces: bool) -> None:
        self._phase, self._kind = "prepare", Kind.WEIGHTS
        self._devices_per_node, self._has_workspaces = devices_per_node, has_workspaces
        self._live: dict[int, _Allocation] = {}
        self._total = 0
        self.restart()

    def restart(self) -> None:
        self._changes = [(each, each.size) for each in self._live.values()]
        self._fullest: dict[Site, tuple[int, int]] = {}
        self._work: dict[str, Vector] = {}

    def begin(self, phase: str, kind: Kind) -> None:
        """`kind` is that of the allocations from now on."""
        self._phase, self._kind = phase, kind
        self._fullest[phase, "start"] = self._total, len(self._changes) - 1

    def read(self) -> Reading:
        changes = np.zeros((len(self._changes), len(Kind)))
        changes[range(len(changes)), [each.kind for each, _ in self._changes]] = [size for _, size in self._changes]
        held = changes.cumsum(0)
        return Reading({site: held[moment].copy() for site, (_, moment) in self._fullest.items()}, self._work)

    def mark(self, tensors: Iterable[Tensor], kind: Kind) -> None:
        for tensor in tensors:
            self._allocation_of(local_tensor(tensor), "mark").kind = kind

    def note_operator(self, name: str, inputs: list[Tensor], made: list[Tensor], flops: int) -> None:
        if flops:
            self._add_work(Work.FLOPS, flops)
        for tensor in made:
            allocation = self._allocation_of(tensor, name)
            source = self._live.get(id(inputs[0].untyped_storage())) if name == "aten::_to_copy" else None
            if source is not None and source.kind is Kind.WEIGHTS:  # Autocast's copy.
                allocation.kind = Kind.WEIGHTS
        if name in _FILLS:
            self.mark(inputs, _FILLS[name])
        if self._has_workspaces and (size := workspace(name, inputs)):
            scratch = _Allocation(Kind.ACTIVATIONS)
            self._resize(scratch, size, name, ())
            self._resize(scratch, 0)

    def note_traffic(self, traffic: Traffic) -> None:
        is_in_node = min(traffic.ranks) // self._devices_per_node == max(traffic.ranks) // self._devices_per_node
        self._add_work(Work.SENT_IN_NODE if is_in_node else Work.SENT_BETWEEN_NODES, traffic.nbytes)

    def note_resize(self, storage: UntypedStorage, size: int) -> None:
        if (allocation := self._live.get(id(storage))) is not None:
            allocation.kind = Kind.WEIGHTS
            self._resize(allocation, size, "resize", (size,))

    def _allocation_of(self, tensor: Tensor, name: str) -> _Allocation:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key not in self._live:
            freed = weakref.ref(storage, lambda _: self._resize(self._live.pop(key), 0))
            self._live[key] = _Allocation(self._kind, storage=freed)
            self._resize(self._live[key], storage.size(), name, (tensor.shape, tensor.dtype))
        return self._live[key]

    def _resize(self, allocation: _Allocation, size: int, name: str = "", shape: Hashable = ()) -> None:
        change, allocation.size = size - allocation.size, size
        self._total += change
        self._changes.append((allocation, change))
        # A shape that follows the model's depth, as that of the routers' joined logits does, matches by name alone.
        for site in ((self._phase, name), (self._phase, name, shape)) if change > 0 else ():
            if self._total > self._fullest.get(site, (0, 0))[0]:
                self._fullest[site] = self._total, len(self._changes) - 1

    def _add_work(self, kind: Work, amount: int) -> None:
        self._work.setdefault(self._phase, np.zeros(len(Work)))[kind] += amount
