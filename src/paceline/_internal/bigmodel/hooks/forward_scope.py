"""What happens once around the whole forward of an offloaded model."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.devices import as_device
from paceline._internal.bigmodel.hooks.align_devices import AlignDevicesHook, offload_hook_of
from paceline._internal.bigmodel.hooks.base import SequentialHook
from paceline._internal.bigmodel.mmap_tensors import require_unchanged, sources_of
from paceline._internal.bigmodel.offload_folder import stored_in
from paceline._internal.bigmodel.tensors import META, Slot, children, like, slots
from paceline._internal.core.errors import UsageError
from paceline._internal.core.torch_private.module import parameter_table, submodule_table
from paceline._internal.runtime.devices import CPU

_loads = 0  # How often any model's stored weights have been replaced.


def note_new_values() -> None:
    global _loads
    _loads += 1


@dataclass
class _InPlace:
    """A hook whose weights need no copy, with each slot's placeholder and weight."""

    module: nn.Module
    hook: AlignDevicesHook
    weights_map: Mapping[str, Tensor]
    swaps: list[tuple[Slot, Tensor, Tensor]]

    def is_current(self) -> bool:
        """Libraries replace maps and parameters, and cast them. The hook then does its own loading."""
        hook = self.hook
        if vars(self.module).get("_hf_hook") is not hook or hook.weights_map is not self.weights_map:
            return False
        for slot, placeholder, weight in self.swaps:
            held = slot.table.get(slot.key)
            if (held is not placeholder and held is not weight) or weight.dtype != placeholder.dtype:
                return False
        return True


class ModelScope:
    """Checks the model, and puts all weights that the CPU uses in place into their modules at once.

    They cost no memory. Swapping them layer by layer is slow, since each layer flushes the processor's caches.
    """

    def __init__(self, hooked: list[tuple[nn.Module, AlignDevicesHook]], stored: Iterable[Tensor]) -> None:
        self._stored, self._loads = list(stored), _loads
        self._sources = sources_of(self._stored)
        self._in_place: list[_InPlace] = []
        for module, hook in hooked:
            if hook.weights_map is None or hook.execution_device is None or as_device(hook.execution_device) != CPU:
                continue
            vacant = [slot for slot in slots(module, hook.place_submodules) if slot.tensor.is_meta]
            found = [(slot, stored_in(hook.weights_map, slot.name)) for slot in vacant if slot.name in hook.weights_map]
            if len(found) == len(vacant) and all(_is_usable(slot.tensor, data) for slot, data in found):
                swaps = [(slot, slot.tensor, like(slot.tensor, data)) for slot, data in found]
                self._in_place.append(_InPlace(module, hook, hook.weights_map, swaps))

    def begin(self, module: nn.Module) -> None:
        if self._loads != _loads:
            self._follow_new_values()
        require_unchanged(self._sources)
        _require_values(module)
        if torch.is_grad_enabled():  # These weights last, so they would collect gradients until RAM is full.
            return
        user = -threading.get_ident()
        for each in self._in_place:
            if each.is_current():
                each.hook.load_ready(user, each.swaps)

    def end(self, module: nn.Module) -> None:
        user = -threading.get_ident()
        for each in self._in_place:
            each.hook.unload(user)

    def _follow_new_values(self) -> None:
        self._loads, self._sources = _loads, sources_of(self._stored)
        for each in self._in_place:
            each.swaps = [(slot, old, like(old, stored_in(each.weights_map, slot.name))) for slot, old, _ in each.swaps]


def _is_usable(placeholder: Tensor, data: Tensor) -> bool:
    is_plain = type(placeholder) in (Tensor, nn.Parameter) and type(data) is Tensor
    return is_plain and data.is_cpu and data.dtype == placeholder.dtype


def _require_values(model: nn.Module) -> None:
    """torch multiplies by a meta weight without an error, and PEFT puts a new adapter on its layer's device."""
    waiting = [model]
    while waiting:
        module = waiting.pop()
        hook = vars(module).get("_hf_hook")
        if isinstance(hook, SequentialHook):
            hook = offload_hook_of(module)
        if hook is not None and getattr(hook, "offload", False):
            if submodule_table(module) and not hook.place_submodules:
                waiting += [child for _, child in children(module)]
            continue
        for weight in parameter_table(module).values():
            if weight is not None and weight.is_meta and getattr(hook, "execution_device", None) not in (META, "meta"):
                name = next(name for name, each in model.named_parameters() if each is weight)
                raise UsageError(
                    f"{name} is on the meta device, and nothing loads it. To add layers or adapters to an offloaded "
                    "model, call remove_hook_from_submodules(model), add them, and then call dispatch_model again."
                )
        waiting += [child for child in submodule_table(module).values() if child is not None]
