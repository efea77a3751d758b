"""What the launcher needs to know about this node."""

from __future__ import annotations

import os
from importlib import metadata, util
from pathlib import Path
from types import ModuleType

from paceline._internal.core.constants import DEVICE_VISIBLE_DEVICES_ENV_VARS
from paceline._internal.core.environment import patch_environment
from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import Resolved
from paceline._internal.core.settings.training import DEBUG


def load_torch() -> ModuleType:
    """Import torch into the launcher, without its C++ warnings: each lost connection would print a backtrace."""
    level = os.environ.get("TORCH_CPP_LOG_LEVEL") or ("WARNING" if DEBUG.resolve().value else "FATAL")
    with patch_environment(TORCH_CPP_LOG_LEVEL=level):
        import torch
    return torch


def is_cpu_build() -> bool:
    """Whether torch is known to have no accelerator, without the seconds that it takes to load."""
    # The metadata's version may be that of another torch, which this one shadows or has overwritten.
    origin = getattr(util.find_spec("torch"), "origin", None)
    is_marked = origin is not None and "+cpu'" in Path(origin).with_name("version.py").read_text()
    return is_marked and not metadata.entry_points(group="torch.backends")


def find_accelerators() -> tuple[str, int]:
    """The type and number of the visible accelerators. No device is initialised, so forking stays possible."""
    if is_cpu_build():
        return "cpu", 0
    accelerator = load_torch().accelerator
    kind = accelerator.current_accelerator()
    count = accelerator.device_count() if kind is not None else 0
    return (kind.type, count) if count else ("cpu", 0)


def choose_devices(gpu_ids: Resolved[str], kind: str, present: int) -> dict[str, str]:
    """The variable that shows only `gpu_ids`. It never widens an inherited one, which may be a scheduler's grant."""
    names = gpu_ids.value.split(",")
    variable = DEVICE_VISIBLE_DEVICES_ENV_VARS.get(kind)
    inherited = [name.strip() for name in os.environ.get(variable or "", "").split(",") if name.strip()]
    if not present:
        raise SettingError(f"{gpu_ids} names accelerators, and this node offers none. Leave it out, or pass --cpu.")
    if not set(names) <= set(inherited):
        offered = f"{variable}={','.join(inherited)} offers" if inherited else "this node has"
        if not all(int(name) < present if name.isdigit() else not inherited for name in names):
            raise SettingError(f"{gpu_ids} names a device beyond the {present} that {offered}. Count them from 0.")
        names = [inherited[int(name)] for name in names] if inherited else names
    return {variable: ",".join(names)} if variable else {}
