"""The meta tensors that stand in a module for its offloaded ones."""

from __future__ import annotations

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paceline._internal.bigmodel.tensors import META, Replacements, Slot, bare, like

_placeholders = Replacements()
# What `load_checkpoint_in_model` leaves for `dispatch_model`. An offload folder could be another model's by then.
_values = WeakIdKeyDictionary()


def vacate(slot: Slot) -> None:
    """Put a placeholder in the slot. Tied tensors get the same one."""
    tensor = slot.tensor
    if not tensor.is_meta:
        slot.put(_placeholders.of(tensor, lambda: like(tensor, bare(tensor).to(META))))
    placeholder, layer = slot.tensor, vars(slot.owner)
    if hasattr(placeholder, "SCB"):  # An 8-bit layer that has run has taken the scales from its weight.
        vars(placeholder).update(CB=None, SCB=placeholder.SCB if placeholder.SCB is not None else layer["state"].SCB)
        drop_cached_weight(slot)
    if "support_avx512bf16_for_cpu" in layer:  # A 4-bit layer would repack its weight once, and expect it so for ever.
        layer["support_avx512bf16_for_cpu"] = False


def drop_cached_weight(slot: Slot) -> None:
    """bitsandbytes' 8-bit layer keeps a second reference to its weight."""
    if hasattr(slot.tensor, "SCB"):
        vars(slot.owner)["state"].CB = None


def remember_values(placeholder: Tensor, values: Tensor) -> None:
    _values[placeholder] = values


def remembered_values(placeholder: Tensor) -> Tensor | None:
    values: Tensor | None = _values.get(placeholder)
    return values
