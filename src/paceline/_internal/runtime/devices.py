"""Finding the device. CUDA, ROCm, XPU and MPS share this code."""

from __future__ import annotations

from typing import Any

import torch

from paceline._internal.core.enums import DistributedType
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.settings.training import TORCH_DEVICE
from paceline._internal.runtime import xla
from paceline._internal.runtime.environments.detect import RankInfo

CPU = torch.device("cpu")


def accelerator_type() -> str | None:
    """The type of this node's usable accelerator, such as `cuda`."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return device.type if device is not None else None


def is_device_available(device_type: str) -> bool:
    return accelerator_type() == device_type


def device_module(device: torch.device | str) -> Any:
    """What seeds a device, and gets and sets its generator's state."""
    return xla if torch.device(device).type == "xla" else torch.get_device_module(device)


def wait_for_stream(device: torch.device) -> None:
    """Not for the whole device: another stream may hold a receive that only a later step of this rank completes."""
    if device.type == accelerator_type():
        torch.accelerator.current_stream(device).synchronize()


def select_device(rank_info: RankInfo, cpu: bool) -> torch.device:
    """Choose this process's device, and make it the current one."""
    if cpu:
        return CPU
    requested = TORCH_DEVICE.resolve()
    if requested.value is None and xla.is_wanted():
        return xla.connect(rank_info)
    if requested.value is not None:
        try:
            device = torch.device(requested.value)
        except RuntimeError:
            raise SettingError(f"{requested} is no torch device. Use a name such as cpu or cuda:0.") from None
        if device.type not in ("cpu", accelerator_type()):
            raise SettingError(f"{requested} names a device that this node lacks. Unset it.")
    else:
        device = torch.device(accelerator_type() or "cpu")
    if device.type == "cpu":
        return CPU
    if device.type == "mps":
        if rank_info.size > 1:
            raise UnsupportedError("Processes cannot share an MPS device. Run one process, or pass --cpu.")
        return device
    if device.index is None:
        device = torch.device(device.type, _device_index(rank_info, device.type))
    torch.accelerator.set_device_index(device.index)
    return device


def _device_index(rank_info: RankInfo, device_type: str) -> int:
    if not rank_info.launched:
        return torch.accelerator.current_device_index()
    count = torch.accelerator.device_count()
    if count == 1:  # A scheduler may show each process its own device only.
        return 0
    if rank_info.local_rank >= count:
        raise SettingError(
            f"This is process {rank_info.local_rank + 1} on a node with {count} {device_type} devices. "
            f"Start at most {count} processes on it, or pass --cpu."
        )
    return rank_info.local_rank


def distributed_type_for(device: torch.device, processes: int) -> DistributedType:
    if device.type == "xla":
        return DistributedType.XLA
    if processes == 1:
        return DistributedType.NO
    return DistributedType.__members__.get(f"MULTI_{device.type.upper()}", DistributedType.MULTI_GPU)


def supports_bf16(device: torch.device) -> bool:
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    check = getattr(device_module(device), "is_bf16_supported", None)
    return check is None or bool(check())
