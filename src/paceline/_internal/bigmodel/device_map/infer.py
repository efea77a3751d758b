"""Choosing a device for each layer.

Layers fill the GPUs in order, then the CPU, then the disk. Layers that share a tensor go together. The first GPU in
use, or the CPU if there is none, runs the offloaded layers, so it keeps room for the largest of them and for their
buffers. The CPU keeps room for the largest layer on disk.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from paceline._internal.bigmodel.device_map.max_memory import Budget, MaxMemory, get_max_memory
from paceline._internal.bigmodel.device_map.validate import clean_device_map
from paceline._internal.bigmodel.devices import DISK, is_host
from paceline._internal.bigmodel.hooks.align_devices import may_be_offloaded
from paceline._internal.bigmodel.hooks.attach import loads_as_a_whole
from paceline._internal.bigmodel.sizes import DtypeLike, Scale, SpecialDtypes
from paceline._internal.bigmodel.tensors import ClassNames, Slot, children, is_named, join, slots
from paceline._internal.core.errors import SettingError, suggestion

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_FRACTION_OF_A_LONE_GPU = 0.9  # The rest is for activations.
_Key = int | str


@dataclass(eq=False)
class Layer:
    """A module that cannot be split, or the tensors that a split module holds itself."""

    names: list[str]
    slots: list[Slot]


@dataclass(eq=False)
class _Cluster:
    """Layers that share tensors. `staying` is the part of `size` that is never offloaded."""

    layers: list[Layer] = field(default_factory=list)
    size: int = 0
    staying: int = 0
    largest_layer: int = 0


def layers_of(module: nn.Module, no_split: ClassNames, name: str = "") -> Iterator[Layer]:
    inner, prefix = children(module), f"{name}." if name else ""
    is_parametrized = nn.utils.parametrize.is_parametrized(module)
    if not inner or is_parametrized or is_named(module, no_split) or loads_as_a_whole(module, None):
        yield Layer([name], slots(module, prefix=prefix))
        return
    own = slots(module, recurse=False, prefix=prefix)
    if own:
        yield Layer([slot.name for slot in own], own)
    for key, child in inner:
        yield from layers_of(child, no_split, join(name, key))


class Planner:
    def __init__(self, model: nn.Module, no_split: ClassNames, scale: Scale, offload_buffers: bool = False) -> None:
        self.layers = list(layers_of(model, no_split))
        self.clusters = _clusters(self.layers, scale, offload_buffers)

    def assign(self, budget: Budget, fallback: bool = False) -> dict[_Cluster, _Key]:
        devices = [device for device in budget if device != DISK]
        reserves: Counter[_Key] = Counter()
        while True:
            homes = self._fill({device: budget[device] - reserves[device] for device in devices}, fallback)
            needed = self._reserves(homes)
            if all(size <= reserves[device] for device, size in needed.items()):
                return homes
            reserves |= needed  # Reserves only grow, so this ends.

    def fits_on_gpus(self, budget: Budget) -> bool:
        gpus = {device: size for device, size in budget.items() if not is_host(device)}
        return DISK not in self._fill(gpus, fallback=False).values()

    def _fill(self, room: Budget, fallback: bool) -> dict[_Cluster, _Key]:
        homes: dict[_Cluster, _Key] = {}
        for device, left in room.items():
            waiting = [cluster for cluster in self.clusters if cluster not in homes]
            may_skip = fallback and bool(waiting) and waiting[0].size > left
            for cluster in waiting:
                if cluster.size <= left:
                    homes[cluster], left = device, left - cluster.size
                elif not may_skip:
                    break
        return {cluster: homes.get(cluster, DISK) for cluster in self.clusters}

    @staticmethod
    def _reserves(homes: dict[_Cluster, _Key]) -> Counter[_Key]:
        gpus = sorted({home for home in homes.values() if not is_host(home)}, key=lambda key: (key == "mps", key))
        needed: Counter[_Key] = Counter()
        needed["cpu"] = max((each.largest_layer for each, home in homes.items() if home == DISK), default=0)
        main = gpus[0] if gpus else "cpu"
        offloaded = [each for each, home in homes.items() if is_host(home) and home != main]
        needed[main] = max((each.largest_layer for each in offloaded), default=0) + sum(e.staying for e in offloaded)
        return needed


def _clusters(layers: list[Layer], scale: Scale, offload_buffers: bool) -> list[_Cluster]:
    leader = {layer: layer for layer in layers}

    def find(layer: Layer) -> Layer:
        while leader[layer] is not layer:
            leader[layer] = leader[leader[layer]]
            layer = leader[layer]
        return layer

    holders: dict[int, Layer] = {}
    sizes: dict[int, int] = {}
    for layer in layers:
        for slot in layer.slots:
            key = id(slot.tensor)
            sizes[key] = max(sizes.get(key, 0), scale(slot.name, slot.tensor))
            leader[find(layer)] = find(holders.setdefault(key, layer))
    clusters: dict[Layer, _Cluster] = {}
    for layer in layers:
        if layer.slots:
            clusters.setdefault(find(layer), _Cluster()).layers.append(layer)
    for cluster in clusters.values():
        found = [slot for layer in cluster.layers for slot in layer.slots]
        staying = {id(slot.tensor) for slot in found if not may_be_offloaded(slot, offload_buffers)}
        cluster.size = sum(sizes[key] for key in {id(slot.tensor) for slot in found})
        cluster.staying = sum(sizes[key] for key in staying)
        cluster.largest_layer = max(
            sum(sizes[key] for key in {id(slot.tensor) for slot in layer.slots} - staying) for layer in cluster.layers
        )
    return list(clusters.values())


def infer_auto_device_map(
    model: nn.Module,
    max_memory: MaxMemory = None,
    no_split_module_classes: ClassNames = None,
    dtype: DtypeLike | None = None,
    special_dtypes: SpecialDtypes = None,
    verbose: bool = False,
    clean_result: bool = True,
    offload_buffers: bool = False,
    fallback_allocation: bool = False,
) -> dict[str, int | str]:
    """Work out a device map that fills the GPUs, then the CPU, then the disk.

    Args:
        model: The model, which may be on the meta device.
        max_memory: The bytes that weights may take on each device, as numbers or as text such as "10GB". Default: what
            is free.
        no_split_module_classes: Names of classes that stay on one device, such as blocks with a residual connection.
        dtype: Count floating-point tensors as if they had this dtype.
        special_dtypes: Other dtypes for single tensors, by the tensor's name.
        verbose: Print each decision.
        clean_result: Give the whole model one entry if it is on one device.
        offload_buffers: The buffers of offloaded layers will be offloaded too.
        fallback_allocation: A device that is too small for the next layer takes later ones that fit.

    Example:
        ```python
        import torch
        from paceline import infer_auto_device_map

        model = torch.nn.Sequential(*(torch.nn.Linear(100, 100) for _ in range(3)))
        print(infer_auto_device_map(model, max_memory={"cpu": "100KB"}))  # One layer fits, beside room for another.
        ```
    """
    budget = get_max_memory(max_memory)
    planner = Planner(model, no_split_module_classes, Scale(dtype, special_dtypes), offload_buffers)
    homes = planner.assign(budget, fallback_allocation)
    on_disk = sum(cluster.size for cluster, home in homes.items() if home == DISK)
    if on_disk > budget.get(DISK, on_disk):
        raise SettingError(f"{on_disk} bytes are left for the disk, but max_memory allows {budget[DISK]}. Raise it.")
    for cluster, home in homes.items() if verbose else ():
        print(f"{', '.join(name for layer in cluster.layers for name in layer.names)}: {cluster.size} bytes on {home}")
    by_layer = {layer: home for cluster, home in homes.items() for layer in cluster.layers}
    order = [*budget, DISK]
    home = next(iter(homes.values()), order[0])
    entries: dict[str, _Key] = {}
    for layer in planner.layers:
        home = by_layer.get(layer, home)  # A layer without tensors runs where the one before it did.
        entries.update(dict.fromkeys(layer.names, home))
    # dispatch_model runs offloaded layers on the first device in the map.
    device_map = dict(sorted(entries.items(), key=lambda entry: order.index(entry[1])))
    for name in [""] if clean_result else dict.fromkeys(name.partition(".")[0] for name in entries):
        clean_device_map(device_map, name)
    return device_map


def get_balanced_memory(
    model: nn.Module,
    max_memory: MaxMemory = None,
    no_split_module_classes: ClassNames = None,
    dtype: DtypeLike | None = None,
    special_dtypes: SpecialDtypes = None,
    low_zero: bool = False,
) -> Budget:
    """A `max_memory` with which `infer_auto_device_map` loads the GPUs evenly, and offloads no more than it must.

    Args:
        model: The model, which may be on the meta device.
        max_memory: The bytes that weights may take on each device, as numbers or as text such as "10GB". Default: what
            is free.
        no_split_module_classes: Names of classes that must stay whole on one device, such as blocks with a residual
            connection.
        dtype: Count floating-point tensors as if they had this dtype.
        special_dtypes: Other dtypes for single tensors, by the tensor's name.
        low_zero: Put as little as possible on the first GPU, which leaves it free for generating.
    """
    budget = get_max_memory(max_memory)
    gpus = [device for device, size in budget.items() if not is_host(device) and size > 0]
    if len(gpus) == 1 and max_memory is None:
        budget[gpus[0]] = int(budget[gpus[0]] * _FRACTION_OF_A_LONE_GPU)
    if len(gpus) < 2:
        return budget
    planner = Planner(model, no_split_module_classes, Scale(dtype, special_dtypes))
    if not planner.fits_on_gpus(budget):
        return budget

    def tightest(capped: Callable[[int], Budget]) -> Budget:
        caps = range(max(budget[gpu] for gpu in gpus) + 1)
        return capped(bisect.bisect_left(caps, True, key=lambda cap: planner.fits_on_gpus(capped(cap))))

    if low_zero:
        budget = tightest(lambda cap: {**budget, gpus[0]: min(cap, budget[gpus[0]])})
    even = gpus[1:] if low_zero else gpus
    balanced = tightest(lambda cap: {**budget, **{gpu: min(cap, budget[gpu]) for gpu in even}})
    return {**balanced, gpus[-1]: budget[gpus[-1]]}  # It takes the overflow if a caller trims the budgets further.


def plan(
    model: nn.Module, strategy: str, max_memory: MaxMemory, no_split: ClassNames, scale: Scale, offload_buffers: bool
) -> dict[str, int | str]:
    """The device map that a strategy's name stands for."""
    if strategy not in STRATEGIES:
        raise SettingError(
            f"device_map is {strategy!r}, but it must be a dict, a device or one of {', '.join(STRATEGIES)}."
            + suggestion(strategy, STRATEGIES)
        )
    options: dict[str, Any] = {"dtype": scale.dtype, "special_dtypes": scale.special_dtypes}
    if strategy != "sequential":
        max_memory = get_balanced_memory(model, max_memory, no_split, low_zero=strategy == "balanced_low_0", **options)
    return infer_auto_device_map(model, max_memory, no_split, offload_buffers=offload_buffers, **options)
