"""New values for the weights of a model that stays offloaded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from paceline._internal.bigmodel.hooks.align_devices import offload_hook_of
from paceline._internal.bigmodel.hooks.forward_scope import note_new_values
from paceline._internal.bigmodel.mmap_tensors import PathLike, is_mapped, spill
from paceline._internal.bigmodel.offload_folder import describe, hand_out_as, save_offload_index, store, stored_in
from paceline._internal.bigmodel.tensors import is_parameter_subclass, join, slots
from paceline._internal.core.errors import UnsupportedError


@dataclass
class OffloadedTensor:
    """A placeholder, with each `weights_map` that has its values, and its name there."""

    name: str
    placeholder: Tensor
    entries: list[tuple[Mapping[str, Tensor], str]] = field(default_factory=list)

    def replace(self, values: Tensor, folder: PathLike | None = None) -> None:
        """The stored objects stay the same, because the prefetcher holds them. What was on disk stays out of RAM."""
        values, dtype = values.detach(), self.placeholder.dtype
        for weights, key in self.entries:
            hand_out_as(weights, key, dtype)
        for stored in {stored_in(weights, key) for weights, key in self.entries}:
            if not is_mapped(stored):
                if stored.is_pinned() and stored.dtype == dtype:
                    stored.copy_(values)
                else:  # The old memory may be that of a state dict of the script's.
                    stored.data = values.to(stored.device, dtype, copy=True)
            elif is_mapped(values) and (values.dtype == dtype or folder is None):
                stored.data = values
            elif folder is None:
                stored.data = spill(values.to(dtype))
            else:
                stored.data = store(values.to(dtype), self.name, folder)
                save_offload_index({self.name: describe(stored)}, folder)
        note_new_values()


def offloaded_tensors(model: nn.Module) -> dict[int, OffloadedTensor]:
    """By the `id` of their placeholders. It raises if one of them cannot be replaced."""
    found: dict[int, OffloadedTensor] = {}
    for prefix, module in model.named_modules():
        hook = offload_hook_of(module)
        if hook is None or hook.weights_map is None:
            continue
        hook._put_placeholders_back()
        for slot in slots(module, hook.place_submodules):
            if not slot.tensor.is_meta or slot.name not in hook.weights_map:
                continue
            name, stored = join(prefix, slot.name), stored_in(hook.weights_map, slot.name)
            is_plain = type(stored) in (Tensor, nn.Parameter) and not is_parameter_subclass(slot.tensor)
            if not is_plain or stored is not stored_in(hook.weights_map, slot.name):
                raise UnsupportedError(
                    f"{name} is quantised, or comes from a weights_map that cannot be written, so it cannot be "
                    "replaced while it is offloaded. Call remove_hook_from_submodules(model), load, and dispatch again."
                )
            tensor = found.setdefault(id(slot.tensor), OffloadedTensor(name, slot.tensor))
            tensor.entries.append((hook.weights_map, slot.name))
    return found


def load_offloaded_part(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Load the offloaded tensors, and leave placeholders in `state`, which `load_state_dict` passes over."""
    offloaded, loaded = offloaded_tensors(model), set()
    for slot in slots(model) if offloaded else ():
        if slot.name in state and id(slot.tensor) in offloaded:
            if id(slot.tensor) not in loaded:
                offloaded[id(slot.tensor)].replace(state[slot.name])
            loaded.add(id(slot.tensor))
            state[slot.name] = slot.tensor
