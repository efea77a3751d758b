"""Device maps: dicts from the names of modules and tensors to devices. The most specific entry counts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from paceline._internal.bigmodel.devices import Device
from paceline._internal.bigmodel.errors import listing
from paceline._internal.bigmodel.tensors import slots
from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.runtime.process import warn

DeviceMap = Mapping[str, Device]


def _prefixes(name: str) -> Iterator[str]:
    """From the name itself to the empty one."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def lookup(device_map: DeviceMap, name: str) -> Device | None:
    return next((device_map[prefix] for prefix in _prefixes(name) if prefix in device_map), None)


def check_device_map(model: nn.Module, device_map: DeviceMap) -> None:
    """Raise unless the map gives a device to every tensor of the model's state dict.

    Args:
        model: The model.
        device_map: A dict from the names of modules or tensors to a GPU's number, a device, "cpu" or "disk".
    """
    if not isinstance(device_map, Mapping):
        raise SettingError(
            f"device_map is {device_map!r}, but here it must be a dict from module names to devices. "
            "Make one with infer_auto_device_map."
        )
    found = slots(model)
    names = {name for name, _ in model.named_modules(remove_duplicate=False)} | {slot.name for slot in found}
    unknown = [key for key in device_map if key not in names]
    hint = f" It names {listing(unknown)}, which the model lacks.{suggestion(unknown[0], names)}" if unknown else ""
    uncovered = [slot.name for slot in found if slot.is_persistent and lookup(device_map, slot.name) is None]
    if uncovered:
        raise SettingError(f"device_map gives no device to {listing(uncovered)}. Add entries for them.{hint}")
    if unknown:
        warn(f"Part of device_map has no effect.{hint}")


def clean_device_map(device_map: dict[str, Any], module_name: str = "") -> dict[str, Any]:
    """Merge, in place, the entries of each module under `module_name` that is wholly on one device.

    Args:
        device_map: The map, which is changed and returned.
        module_name: Only entries under this module are merged. Default: the whole model.
    """
    devices: dict[str, set[Any]] = {}
    for name, device in device_map.items():
        for prefix in _prefixes(name):
            devices.setdefault(prefix, set()).add(device)
    cleaned = {}
    for name, device in device_map.items():
        wider = list(_prefixes(name))
        wider = wider[: wider.index(module_name) + 1] if module_name in wider else []
        # Below an entry, what is not listed belongs to that entry, so a wider name would take it away.
        outer = next((prefix for prefix in _prefixes(name) if prefix != name and prefix in device_map), None)
        if outer is not None and len(devices[outer]) > 1:
            wider = []
        cleaned[next((prefix for prefix in reversed(wider) if len(devices[prefix]) == 1), name)] = device
    device_map.clear()
    device_map.update(cleaned)
    return device_map


def check_tied_parameters_on_same_device(tied_params: Iterable[Iterable[str]], device_map: DeviceMap) -> None:
    """Warn about each group of tied names that the map spreads over devices.

    Args:
        tied_params: Groups of names, as `find_tied_parameters` returns them.
        device_map: A dict from the names of modules or tensors to a GPU's number, a device, "cpu" or "disk".
    """
    for names in tied_params:
        devices = {name: lookup(device_map, name) for name in names}
        if len(set(devices.values())) > 1:
            warn(f"Tied parameters are on different devices: {devices}. Put them on one, to keep a single copy.")
