"""Following every tensor of one forward and backward pass, on any device."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.nested import tensors_in
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.core.torch_private.fsdp import gathered_weights
from paceline._internal.core.torch_private.memory import OperatorWatch
from paceline._internal.optimizations.memory.profile import Call, Growth, Mode, Profile
from paceline._internal.optimizations.trial import margins
from paceline._internal.optimizations.trial.runs import Samples, sample


@dataclass(eq=False)
class _Allocation:
    """It is held from the moment `start` to just before `end`."""

    storage: weakref.ref[Any]
    shape: tuple[int, ...]
    size: int
    start: int
    end: int | None = None


@dataclass
class _Visit:
    block: int
    start: int
    inputs: list[tuple[tuple[int, ...], int]]
    outputs: Samples = field(default_factory=dict)
    end: int | None = None
    activations: list[_Allocation] = field(default_factory=list)


class Meter:
    """A moment is the number of allocations so far."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._allocations: list[_Allocation] = []
        self._visits: list[_Visit] = []
        self._boundaries: list[int] = []
        self._lengths: set[int] = set()
        self._counts: set[int] = set()
        self._gathered_bytes = 0
        self.has_seen_a_difference = False
        self._is_paused = self._is_in_block = self._communicates = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Compiled code hides its tensors, and holds no more of them than eager code does."""
        with torch.compiler.set_stance("force_eager"), set_checkpoint_early_stop(False), OperatorWatch(self._note):
            yield
        leaves = [local_tensor(each.grad) for each in self._model.parameters() if each.grad is not None]
        gradients, gathered = storages_of(leaves), storages_of(list(gathered_weights([self._model])))
        for each in self._allocations:
            if id(each.storage()) in gathered:  # FSDP resizes these, and `_mark` has read their sizes.
                each.size = 0
            elif id(each.storage()) in gradients:  # The script's own are counted apart, and this one joins them.
                each.end = next((moment for moment in self._boundaries if moment > each.start), None)

    def visit(self, block: int, inputs: list[Tensor], run: Callable[[Callable[..., Any]], Any]) -> Any:
        """`run(run_again)` makes the block's forward pass."""
        for each in inputs[:1]:
            self._lengths.update(each.shape[1:2] if each.ndim == 3 else ())
            self._counts.update((*each.shape[:1], math.prod(each.shape[:-1])))
        sizes = [(tuple(each.shape), local_tensor(each).nbytes) for each in inputs if each.requires_grad]
        self._visits.append(visit := _Visit(block, self._mark(), sizes))

        def run_again(forward: Callable[[], Any]) -> None:
            start = visit.end = self._mark()
            outputs = forward()
            first, again = visit.outputs, self._samples(outputs)
            margin = margins.margin_for({each.dtype for each in tensors_in(outputs)} | {self._autocast_type()})
            del outputs
            visit.activations = [each for each in self._allocations[start:] if each.end is None]
            with self._paused():
                if margins.distance(first, again) > margin.outputs:
                    self.has_seen_a_difference = True
                    raise UnsupportedError("a block gives other results when it is run again")

        self._is_in_block = True
        outputs = run(run_again)
        self._is_in_block = False
        visit.outputs = self._samples(outputs)
        return outputs

    def profile(self, blocks: int, least: Mode) -> Profile:
        moments, weights = len(self._allocations) + 1, _shapes_of_weights(self._model)
        changes = np.zeros((moments + 1, len(Growth)))
        for each in self._allocations:
            kind = self._growth(each.shape, weights)
            changes[each.start, kind] += each.size
            changes[moments if each.end is None else each.end, kind] -= each.size
        changes[0, Growth.FIXED] += self._gathered_bytes

        def by_growth(tensors: list[tuple[tuple[int, ...], int]]) -> NDArray[np.float64]:
            total = np.zeros(len(Growth))
            for shape, size in tensors:
                total[self._growth(shape, weights)] += size
            return total

        calls = []
        for visit in self._visits:
            kept = by_growth([(each.shape, each.size) for each in visit.activations])
            calls.append(Call(visit.block, visit.start, visit.end or moments, by_growth(visit.inputs), kept))
        return Profile(changes.cumsum(0)[:-1], calls, blocks, least, self._communicates)

    def _growth(self, shape: tuple[int, ...], weights: set[tuple[int, ...]]) -> Growth:
        is_like_a_batch = not self._counts.isdisjoint(shape[:1])
        if len(shape) >= 3 and self._lengths.issuperset(shape[-2:]):
            return Growth.QUADRATIC
        if len(shape) <= 1 or shape in weights:
            return Growth.UNKNOWN if is_like_a_batch else Growth.FIXED
        return Growth.LINEAR if is_like_a_batch or len(shape) >= 3 else Growth.UNKNOWN

    def _note(self, arguments: Any, result: Any, is_collective: bool) -> None:
        self._communicates |= is_collective and self._is_in_block
        made = {} if self._is_paused else storages_of(tensors_in(result), self._device)
        for key in made.keys() - storages_of(tensors_in(arguments)).keys() if made else ():
            self._add(made[key])

    def _add(self, tensor: Tensor) -> None:
        def end(_: object) -> None:
            allocation.end = allocation.end or len(self._allocations)

        storage = tensor.untyped_storage()
        allocation = _Allocation(
            weakref.ref(storage, end), tuple(tensor.shape), storage.nbytes(), len(self._allocations)
        )
        self._allocations.append(allocation)

    def _mark(self) -> int:
        gathered = storages_of(list(gathered_weights([self._model])))
        self._gathered_bytes = max(self._gathered_bytes, bytes_of(gathered))
        self._boundaries.append(len(self._allocations))
        return self._boundaries[-1]

    def _samples(self, outputs: Any) -> Samples:
        with self._paused():
            return {str(index): sample(each) for index, each in enumerate(tensors_in(outputs))}

    def _autocast_type(self) -> torch.dtype | None:
        kind = self._device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False


def storages_of(tensors: list[Tensor], device: torch.device | None = None) -> dict[int, Tensor]:
    """One tensor for each storage, by the storage's `id`."""
    plain = (each for each in map(local_tensor, tensors) if each.layout is torch.strided and not each.is_nested)
    return {id(each.untyped_storage()): each for each in plain if device is None or each.device.type == device.type}


def bytes_of(storages: dict[int, Tensor]) -> int:
    return sum(each.untyped_storage().nbytes() for each in storages.values())


def _shapes_of_weights(model: nn.Module) -> set[tuple[int, ...]]:
    """Casts, gradients and dequantised copies have these."""
    shapes = {tuple(each.shape) for each in (*model.parameters(), *model.buffers())}
    layers = (each for each in model.modules() if isinstance(each, nn.Linear))
    shapes.update((each.out_features, each.in_features) for each in layers)
    return shapes | {shape[::-1] for shape in shapes if len(shape) == 2}
