"""How much memory each device has to spare."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from paceline._internal.bigmodel.devices import DISK
from paceline._internal.core.errors import SettingError
from paceline._internal.core.resources import available_ram
from paceline._internal.core.sizes import convert_file_size_to_int
from paceline._internal.runtime.devices import accelerator_type
from paceline._internal.runtime.process import warn

Budget = dict[int | str, int]
MaxMemory = Mapping[Any, int | float | str] | None
_NAMED_DEVICES = ("mps", "cpu", DISK)


def get_max_memory(max_memory: MaxMemory = None) -> Budget:
    """The bytes that each device may hold, in the order in which devices are filled.

    Args:
        max_memory: Numbers, or text such as "10GB", by device. Default: what is free now, within cgroup limits.
    """
    if max_memory is None:
        return _free_memory()
    if not isinstance(max_memory, Mapping):
        raise SettingError(f"max_memory is {max_memory!r}, but it must be a dict such as {{0: '10GB', 'cpu': '30GB'}}.")
    for device in max_memory:
        if device not in _NAMED_DEVICES and not (type(device) is int and device >= 0):
            raise SettingError(f"max_memory has the key {device!r}. Use a GPU's number, 'mps', 'cpu' or 'disk'.")
    order: list[int | str] = [*sorted(key for key in max_memory if isinstance(key, int)), *_NAMED_DEVICES]
    budget = {device: convert_file_size_to_int(max_memory[device]) for device in order if device in max_memory}
    if isinstance(max_memory, dict):  # transformers goes on to read numbers from the dict that it passed.
        max_memory.update(budget)
    return budget


def _free_memory() -> Budget:
    kind = accelerator_type()
    if kind == "mps":  # It shares the node's RAM.
        return {"mps": min(available_ram(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())}
    free: Budget = {}
    for index in range(torch.accelerator.device_count() if kind else 0):
        try:
            free[index] = torch.get_device_module(kind).mem_get_info(index)[0]
        except RuntimeError as error:
            warn(f"{kind}:{index} is left out, because its free memory is unknown: {error}", every_process=True)
    return {**free, "cpu": available_ram()}
