"""Carrying out a device map: placing the resident tensors, and attaching the hooks that fetch the others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.device_map.infer import layers_of
from paceline._internal.bigmodel.device_map.validate import DeviceMap, lookup
from paceline._internal.bigmodel.devices import DISK, Device, SkipKeys, as_device
from paceline._internal.bigmodel.errors import WeightsError, listing
from paceline._internal.bigmodel.hooks.align_devices import AlignDevicesHook, may_be_offloaded
from paceline._internal.bigmodel.hooks.attach import loads_as_a_whole
from paceline._internal.bigmodel.hooks.base import ModelHook, SequentialHook, connect, hooks_of, remove_hook_from_module
from paceline._internal.bigmodel.hooks.forward_scope import ModelScope
from paceline._internal.bigmodel.mmap_tensors import PathLike, is_mapped
from paceline._internal.bigmodel.offload_folder import (
    Index,
    OffloadedWeightsLoader,
    PrefixedDataset,
    describe,
    save_offload_index,
    store,
)
from paceline._internal.bigmodel.placeholders import remembered_values
from paceline._internal.bigmodel.prefetch import Prefetcher, PrefetchStep
from paceline._internal.bigmodel.progress import progress
from paceline._internal.bigmodel.tensors import (
    ClassNames,
    Slot,
    bare,
    children,
    is_parameter_subclass,
    join,
    placed,
    slots,
    tied_groups,
)
from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings.offloading import OFFLOAD_PREFETCH
from paceline._internal.runtime.devices import CPU
from paceline._internal.runtime.process import warn
from paceline._internal.runtime.transfers import copy_to, is_dense_on_host, wait_for_uploads


@dataclass(eq=False)
class _Unit:
    """A module with the tensors that its hook would look after."""

    name: str
    module: nn.Module
    slots: list[Slot]
    is_whole: bool
    device: Device | None


@dataclass
class DeviceMapPlan:
    """Where each tensor of a model lives, and where each module runs.

    Attributes:
        main_device: Runs the offloaded modules.
        offloads_cpu: Modules on "cpu" are offloaded, and do not run there.
    """

    model: nn.Module
    device_map: DeviceMap
    main_device: Device
    offloads_cpu: bool
    offload_buffers: bool = False
    preload_module_classes: ClassNames = None
    weights: dict[str, Tensor] = field(default_factory=dict)
    index: Index = field(default_factory=dict)

    def __post_init__(self) -> None:
        as_device(self.main_device)
        self.devices = {DISK if each == DISK else as_device(each) for each in self.device_map.values()}
        self.units = list(self._units(self.model, "", set()))
        self._hooks: dict[nn.Module, AlignDevicesHook] = {}
        self._steps: dict[AlignDevicesHook, PrefetchStep] = {}

    def is_offloading(self, device: Device | None) -> bool:
        return device == DISK or (device is not None and self.offloads_cpu and as_device(device) == CPU)

    def place(self, state_dict: Mapping[str, Tensor] | None, folder: PathLike | None, index: Index | None) -> None:
        """Move resident tensors to their devices, and gather the offloaded ones in `weights`."""
        remove_device_hooks(self.model)
        homes = {slot.name: self._home(slot, unit) for unit in self.units for slot in unit.slots}
        runs_on = {slot.name: unit.device for unit in self.units for slot in unit.slots}
        groups = tied_groups(slot for unit in self.units for slot in unit.slots if homes[slot.name] is not None)
        given = {name: each for name, each in (state_dict or {}).items() if not getattr(each, "is_meta", True)}
        has_gaps = any(group[0].tensor.is_meta and remembered_values(group[0].tensor) is None for group in groups)
        saved = OffloadedWeightsLoader(given, folder, index if has_gaps else {})
        # Everything that can be wrong with the arguments is found before the model changes.
        work = [(group, _values(group, saved)) for group in groups]
        for group, data in work:
            if all(homes[slot.name] == DISK for slot in group) and folder is None and not is_mapped(data):
                raise SettingError(f"{group[0].name} goes to disk, and needs a folder there. Pass offload_dir.")
        written: Index = {}

        def bytes_to_move(group: list[Slot], data: Tensor) -> int:
            return 0 if is_mapped(data) or homes[group[0].name] in (data.device, data.device.type) else data.nbytes

        with progress("Placing weights", sum(bytes_to_move(*each) for each in work)) as advance:
            work.reverse()
            while work:  # Popped, so that each original is freed as soon as it has moved.
                group, data = work.pop()
                old, size = group[0].tensor, bytes_to_move(group, data)
                copies = {
                    home: old if old.device == home and _is_same(old, data) else _moved(old, data, home)
                    for home in (homes[slot.name] for slot in group)
                    if isinstance(home, torch.device)
                }
                if len(copies) > 1 and old.requires_grad:
                    warn(
                        f"device_map puts the tied {listing(slot.name for slot in group)} on different devices, so "
                        "each gets a copy, and the copies would train apart. Put them on one device to keep the tie."
                    )
                if copies:
                    data = bare(next(iter(copies.values())))
                elif any(homes[slot.name] != DISK for slot in group):
                    data = data.cpu()
                elif folder is not None and (not is_mapped(data) or data.dtype != old.dtype):
                    data = store(data.to(old.dtype), group[0].name, folder)
                    written.update({slot.name: describe(data) | {"weight_name": group[0].name} for slot in group})
                for slot in group:
                    home, device = homes[slot.name], runs_on[slot.name]
                    # An offloaded name of a tensor that is on the right device anyway needs no fetching.
                    home = home if isinstance(home, torch.device) or device is None else as_device(device)
                    if home in copies:
                        slot.put(copies[home])
                    else:
                        self.weights[slot.name] = data
                advance(size)
        wait_for_uploads()
        self.index = {name: entry for name, entry in {**saved.index, **written}.items() if name in self.weights}
        if folder is not None:
            save_offload_index(written, folder)

    def attach_hooks(self, skip_keys: SkipKeys) -> None:
        weights = OffloadedWeightsLoader(self.weights, index=self.index)
        is_cpu_only = {*self.devices, as_device(self.main_device)} <= {CPU, DISK}
        for unit in self.units:
            offloaded = [slot for slot in unit.slots if slot.name in self.weights]
            is_named = unit.name == "" or unit.name in self.device_map
            if unit.device is None or not (is_named or offloaded or (not is_cpu_only and _has_tensors(unit.module))):
                continue
            hook = AlignDevicesHook(unit.device, bool(offloaded), unit.name == "", skip_keys=skip_keys)
            self._hooks[unit.module] = hook
            if offloaded:
                hook.weights_map = PrefixedDataset(weights, f"{unit.name}." if unit.name else "")
                hook.offload_buffers, hook.place_submodules = self.offload_buffers, unit.is_whole
                hook.take_weights(unit.module)
                weights.dtypes.update({slot.name: slot.tensor.dtype for slot in offloaded})
                tensors = [(self.weights[slot.name], slot.tensor.dtype) for slot in offloaded]
                # On the CPU an embedding touches only the rows that it needs.
                is_sparse = isinstance(unit.module, nn.Embedding) and as_device(unit.device) == CPU
                if as_device(unit.device) == as_device(self.main_device):
                    # A tensor that is tied to one on another GPU lies there, and cannot be pinned.
                    on_host = [(each, dtype) for each, dtype in tensors if is_dense_on_host(each)]
                    self._steps[hook] = PrefetchStep(on_host, not is_sparse)
            _connect_first(unit.module, hook)
        if self.weights:
            self._hooks[self.model].scopes = (ModelScope(list(self._hooks.items()), self.weights.values()),)

    def start_prefetching(self, no_split: ClassNames, budget: int | None = None, layers: int = 1) -> None:
        """Fetch within the room that a device map leaves for the largest layer, or within the rest of `budget`."""
        if not self._steps or not OFFLOAD_PREFETCH.resolve().value:
            return
        main = as_device(self.main_device)
        sizes = [
            sum(slot.tensor.nbytes for slot in layer.slots if slot.name in self.weights)
            for layer in layers_of(self.model, no_split)
        ]
        room = layers * max(sizes)
        if budget is not None and main != CPU:
            resident = (group[0].tensor for group in tied_groups(slots(self.model)))
            room = max(room, budget - sum(each.nbytes for each in resident if each.device == main))
        prefetcher = Prefetcher(self._steps, main, room)
        for hook in self._steps:
            hook.prefetcher = prefetcher
        if prefetcher.uploader is not None:
            for module, hook in self._hooks.items():
                if any(self._hooks.get(each) in self._steps for each in module.modules()):
                    hook.scopes += (prefetcher.uploader,)

    def _units(self, module: nn.Module, name: str, seen: set[nn.Module]) -> Iterator[_Unit]:
        if module in seen:
            return
        seen.add(module)
        prefix = f"{name}." if name else ""
        is_whole = loads_as_a_whole(module, self.preload_module_classes) and any(
            self.is_offloading(lookup(self.device_map, slot.name)) for slot in slots(module, prefix=prefix)
        )
        own, inner = slots(module, is_whole, prefix), [] if is_whole else children(module)
        device = lookup(self.device_map, name)
        if device is None:  # The map names its parts.
            parts = [each for slot in own if (each := lookup(self.device_map, slot.name)) is not None]
            if name == "" or any(self.is_offloading(each) for each in parts):
                device = self.main_device
            elif parts and not inner:
                device = parts[0]
        yield _Unit(name, module, own, is_whole, self.main_device if self.is_offloading(device) else device)
        for key, child in inner:
            yield from self._units(child, join(name, key), seen)

    def _home(self, slot: Slot, unit: _Unit) -> torch.device | str | None:
        """A device, "cpu" or "disk" for an offloaded tensor, or None for one that the map leaves where it is."""
        device = lookup(self.device_map, slot.name)
        runs_on = as_device(self.main_device if unit.device is None else unit.device)
        if device is None:
            # Maps that are made from a state dict leave out the buffers that it does not hold.
            return None if slot.is_persistent or slot.tensor.is_meta else runs_on
        if not self.is_offloading(device):
            return as_device(device)
        if may_be_offloaded(slot, self.offload_buffers):
            return DISK if device == DISK else "cpu"
        return runs_on


def remove_device_hooks(model: nn.Module) -> None:
    """Offloaded weights come back, and other kinds of hook stay."""
    for module in model.modules():
        hooks = list(hooks_of(module))
        others = [hook for hook in hooks if not isinstance(hook, AlignDevicesHook)]
        if len(others) < len(hooks):
            connect(module, SequentialHook(*(hook for hook in hooks if hook not in others)))
            remove_hook_from_module(module)
            if others:
                connect(module, others[0] if len(others) == 1 else SequentialHook(*others))


def _moved(old: Tensor, data: Tensor, device: torch.device) -> Tensor:
    if data.device != device and not is_parameter_subclass(old):  # Such a class has to do the move itself.
        data = copy_to(data, device, old.dtype)
    return placed(old, data.to(old.dtype), device)


def _is_same(tensor: Tensor, data: Tensor) -> bool:
    """False if a state dict brings other values for the tensor."""
    return type(data) is not Tensor or data.data_ptr() == tensor.data_ptr()


def _has_tensors(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


def _connect_first(module: nn.Module, hook: ModelHook) -> None:
    others = list(hooks_of(module))
    connect(module, SequentialHook(hook, *others) if others else hook)


def _values(group: list[Slot], saved: OffloadedWeightsLoader) -> Tensor:
    """The first there is of: the caller's state dict, the tensor itself, what was loaded for it, the offload index."""
    tensor = group[0].tensor
    name = next((slot.name for slot in group if slot.name in saved.state_dict), None)
    if name is None:
        data = remembered_values(tensor) if tensor.is_meta else bare(tensor)
        if data is not None:
            return data
        name = next((slot.name for slot in group if slot.name in saved), None)
    if name is None:
        raise WeightsError(
            f"{group[0].name} is on the meta device, and neither a state dict nor an offload index has its values. "
            "Load the weights first, as load_checkpoint_and_dispatch does."
        )
    data = bare(saved.stored(name))
    if data.shape != tensor.shape:
        raise WeightsError(
            f"{name} has the shape {tuple(data.shape)} in {saved.origin(name)}, but {tuple(tensor.shape)} in the "
            "model. Build the model with the configuration of these weights."
        )
    return data
