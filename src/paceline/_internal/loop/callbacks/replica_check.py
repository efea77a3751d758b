"""Comparing the copies of each weight, now and then and before a save.

A rank queues the checksums on its device, reads them at a later step when they are ready, and leaves them in the job's
store. The last rank to do so compares them. So no step waits, neither for the device nor for another rank.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from paceline._internal.core.torch_private.distributed import collective_counts
from paceline._internal.core.torch_private.dtensor import is_dtensor, local_tensor
from paceline._internal.core.torch_private.flight_recorder import gloo_collective_counts
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.runtime import process
from paceline._internal.runtime.devices import device_module
from paceline._internal.runtime.distributed.group import describe_by_rank
from paceline._internal.runtime.distributed.store_exchange import gather_on_last, is_first_to
from paceline._internal.runtime.rng import derive_seed

_EARLY_STEPS = (2, 8, 32)  # A faulty loop shows at once.
# Of a weight's norm. Unlike devices, and kernels that add in no fixed order, round differently.
_TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 1e-3}
_TOLERANCE = 1e-5
_CAUSES = (
    "The usual causes are a forward pass through the unwrapped model, weights or gradients that the script changes on "
    "one rank only or with random numbers that differ between ranks, a learning rate that follows one rank's loss, and "
    "faulty hardware. If the replicas are meant to differ, set replica_check_every=0."
)


@dataclass
class _History:
    """Of one optimizer.

    Attributes:
        run: Equal on all ranks, and different for each optimizer that they train together.
        trains_apart: It has stepped on local gradients, after which its state differs between ranks for good.
        unrelated: Models that train apart, but none of whose parameters it has.
    """

    run: str
    steps: int = 0
    trains_apart: bool = False
    unrelated: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    saves: Counter[tuple[int, str]] = field(default_factory=Counter)


class _Checksums:
    """The sum and the norm of some weights, on their way to the host."""

    def __init__(self, run: str, occasion: str, key: str, copies: int, weights: dict[str, torch.Tensor]) -> None:
        self.run, self.occasion, self.copies, self.names = run, occasion, copies, list(weights)
        self.key = f"replicas/{run}/{derive_seed(key, *weights)}"
        self.tolerances = [_TOLERANCES.get(each.dtype, _TOLERANCE) for each in weights.values()]
        device = next(iter(weights.values())).device
        sums = torch.stack([each for weight in weights.values() for each in _sum_and_norm(weight)])
        self._sums = sums.view(-1, 2).to("cpu", non_blocking=True, copy=True)
        self._copied: Any = None if sums.is_cpu else device_module(device).current_stream(device).record_event()

    def is_ready(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def read(self) -> list[list[float]]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._sums.tolist()


class ReplicaCheck(InternalCallback):
    """Checks the parameters that a prepared optimizer has trained, by that optimizer's own count of steps."""

    def __init__(self, loop: StepCoordinator, every: int) -> None:
        self._loop, self._every = loop, every
        self._histories: dict[AcceleratedOptimizer, _History] = {}
        self._pending: list[_Checksums] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_histories": {}, "_pending": []}

    def after_optimizer_step(self) -> None:
        optimizer = self._loop.latest_optimizer
        history = self._histories.get(optimizer) or self._histories.setdefault(optimizer, _History(self._name_run()))
        history.steps += 1
        if not history.trains_apart:
            for model in self._loop.strategy.models_training_apart():
                if model not in history.unrelated:
                    history.trains_apart |= not set(model.parameters()).isdisjoint(optimizer.parameters())
                    history.unrelated.add(model)
            if history.steps % self._every == 0 or history.steps in _EARLY_STEPS:
                self._start(optimizer, history, f"after step {self._loop.steps}", "")
        if self._pending:
            self._compare(waits=False)

    def before_save(self, place: str, may_wait: bool) -> None:
        for optimizer, history in self._histories.items():
            history.saves[history.steps, place] += 1
            label = f"{place} {history.saves[history.steps, place]}"
            self._start(optimizer, history, f"in the save of step {self._loop.steps}", label)
        self._compare(may_wait)

    def on_teardown(self) -> None:
        self._compare(waits=True)

    def after_reset(self) -> None:
        self._compare(waits=True)
        self._histories.clear()

    def _name_run(self) -> str:
        """The count of collectives so far tells runs apart, whatever Accelerators a single rank has made."""
        world, counts = self._loop.strategy.process.world, collective_counts() | gloo_collective_counts()
        groups = (each for each in (world.cpu_group, world.device_group) if each is not None)
        return ".".join(str(counts.get(each.group_name)) for each in groups)

    @torch.no_grad()
    def _start(self, optimizer: AcceleratedOptimizer, history: _History, occasion: str, label: str) -> None:
        if history.trains_apart:
            return
        strategy, models, trained = self._loop.strategy, self._loop.prepared.models, set(optimizer.parameters())
        parts: dict[tuple[str, int, torch.device], dict[str, torch.Tensor]] = {}
        for index, model in enumerate(models):
            for name, parameter in strategy.replicated_parameters(model).items():
                if parameter in trained and _is_plain(weight := local_tensor(parameter.detach())):
                    shard, shards = _shard_of(parameter)
                    kind = shard, strategy.stage_size // shards, weight.device
                    parts.setdefault(kind, {})[f"{name} of model {index}" if len(models) > 1 else name] = weight
        for (shard, copies, _), weights in parts.items():
            if copies > 1:
                self._pending.append(
                    _Checksums(history.run, occasion, f"{history.steps} {label} {shard}", copies, weights)
                )

    def _compare(self, waits: bool) -> None:
        world = self._loop.strategy.process.world
        while self._pending and (waits or self._pending[0].is_ready()):
            own = self._pending.pop(0)
            by_rank = gather_on_last(world, own.key, own.read(), own.copies)
            difference = by_rank and _describe_difference(own, by_rank)
            if difference and is_first_to(world, f"replicas/{own.run}/warning"):
                process.warn(f"The model's replicas differ {own.occasion}. {difference} {_CAUSES}", every_process=True)


def _sum_and_norm(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum moves with any noise, and the norm with changes that cancel out."""
    values = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
    dtype = torch.promote_types(values.dtype, torch.float32)
    return values.sum(dtype=dtype).float(), torch.linalg.vector_norm(values, dtype=dtype).float()


def _is_plain(weight: torch.Tensor) -> bool:
    is_number = (weight.is_floating_point() or weight.is_complex()) and weight.dtype.itemsize > 1
    return is_number and type(weight) is torch.Tensor and weight.layout == torch.strided and not weight.is_meta


def _shard_of(parameter: torch.Tensor) -> tuple[str, int]:
    """A name that the ranks with the same part of this parameter share, and the number of parts."""
    if not is_dtensor(parameter):
        return "", 1
    mesh = parameter.device_mesh
    axes = [axis for axis, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    names = mesh.mesh_dim_names or range(mesh.ndim)
    return str([(names[axis], mesh.get_local_rank(axis)) for axis in axes]), math.prod(map(mesh.size, axes))


def _describe_difference(own: _Checksums, by_rank: dict[int, list[list[float]]]) -> str | None:
    first = next(iter(by_rank.values()))
    differing = [
        index
        for index, tolerance in enumerate(own.tolerances)
        if any(_differ(first[index], each[index], tolerance) for each in by_rank.values())
    ]
    if not differing:
        return None
    sums = {rank: "sum {:.7g} and norm {:.7g}".format(*each[differing[0]]) for rank, each in by_rank.items()}
    others = f" {len(differing) - 1} more of {len(own.names)} differ." * (len(differing) > 1)
    return f"The first such parameter is {own.names[differing[0]]}, with {describe_by_rank(sums)}.{others}"


def _differ(first: list[float], second: list[float], tolerance: float) -> bool:
    """Training that has diverged on all ranks alike is no difference."""
    are_finite = [all(map(math.isfinite, each)) for each in (first, second)]
    if not all(are_finite):
        return any(are_finite)
    margin = tolerance * first[1]
    return not all(math.isclose(*pair, rel_tol=_TOLERANCE, abs_tol=margin) for pair in zip(first, second, strict=True))
