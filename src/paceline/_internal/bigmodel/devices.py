"""The ways in which a device map names a device, and moving a module's inputs and outputs there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from paceline._internal.core.errors import SettingError
from paceline._internal.core.nested import send_to_device
from paceline._internal.runtime.devices import CPU, accelerator_type

Device = int | str | torch.device
SkipKeys = str | Sequence[str] | None
DISK = "disk"
# Hooks ask on every call. These are plain containers because torch.compile cannot trace functools.cache.
_parsed: dict[Device, torch.device] = {}
_accelerators: list[str | None] = []


def as_device(device: Device) -> torch.device:
    """A device in the form that its tensors report, so that `==` works."""
    parsed = _parse(device)
    if parsed.index is None and parsed.type == _accelerator():
        return torch.device(parsed.type, 0 if parsed.type == "mps" else torch.accelerator.current_device_index())
    return parsed


def normalize_device(device: Device) -> torch.device:
    """Turn any way of naming a device into a `torch.device`.

    Args:
        device: A device, its name, or the number of one of this node's accelerators.
    """
    return _parse(device)


def check_device_same(first_device: Device, second_device: Device) -> bool:
    """Whether two names, such as `cuda` and `cuda:0`, mean one device.

    Args:
        first_device: A GPU's number, a device or its name.
        second_device: The one to compare it with.
    """
    return as_device(first_device) == as_device(second_device)


def is_host(device: Device) -> bool:
    """Whether a map's entry is the CPU or the disk. This needs no accelerator to be present."""
    return str(device).partition(":")[0] in ("cpu", DISK)


def default_execution_device() -> torch.device:
    return as_device(_accelerator() or CPU)


def stays_put(device: Device) -> bool:
    """A quick test for the common case that nothing could need moving to this device."""
    return device == "cpu" and _accelerators == [None]


def move(data: Any, device: torch.device, skip_keys: SkipKeys = None) -> Any:
    if device == CPU and _accelerator() is None:  # There is nowhere else that the data could be.
        return data
    return send_to_device(data, device, skip_keys=skip_keys)


def _accelerator() -> str | None:
    if not _accelerators:
        _accelerators.append(accelerator_type())
    return _accelerators[0]


def _parse(device: Device) -> torch.device:
    if device not in _parsed:
        _parsed[device] = _parse_anew(device)
    return _parsed[device]


def _parse_anew(device: Device) -> torch.device:
    if isinstance(device, int):
        kind = _accelerator()
        if kind is None or not 0 <= device < torch.accelerator.device_count():
            count = 0 if kind is None else torch.accelerator.device_count()
            raise SettingError(
                f"Device {device} does not exist: this node has {count} accelerators. "
                "Take it out of device_map and max_memory."
            )
        return torch.device(kind, device)
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise SettingError(f"{device!r} is no device. Use a GPU's number, or a name such as cpu or cuda:0.") from None
    return CPU if parsed.type == "cpu" else parsed
