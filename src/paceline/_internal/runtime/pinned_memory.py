"""Long-lived pinned memory of an exact size, within this rank's budget.

torch's pinned allocator rounds each size up to a power of two and keeps what is freed, which could double the memory
of offloaded weights. So this module maps memory itself, and registers it with CUDA until the last tensor in it is gone.
"""

from __future__ import annotations

import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline._internal.core.resources import total_ram
from paceline._internal.core.settings.offloading import PINNED_MEMORY_FRACTION
from paceline._internal.core.torch_private.storage import is_sole_owner
from paceline._internal.runtime.environments.detect import detect_local_size

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
_sizes: dict[int, int] = {}  # By address. It has no lock, because the garbage collector may change it at any time.


def remaining_budget() -> int:
    budget = int(PINNED_MEMORY_FRACTION.resolve().value * total_ram()) // detect_local_size()
    return max(0, budget - sum(_sizes.copy().values()))


def allocate(size: int, device: torch.device) -> torch.UntypedStorage | None:
    """`size` bytes of pinned memory, or None if there is none to be had. The caller keeps to `remaining_budget`."""
    if not size or (api := _cuda_api(device)) is None:
        return None
    try:
        # A shared mapping, since a forked DataLoader worker would get its own copy of every pinned private page.
        memory = mmap.mmap(-1, size)
    except OSError:
        return None
    owner = np.frombuffer(memory, np.uint8)
    tensor = torch.from_numpy(owner).zero_()  # Several threads touch the pages here. The driver would use one.
    # A failure leaves an error behind in its thread, which the next kernel launch there would report as its own.
    with ThreadPoolExecutor(1, initializer=api.set_device, initargs=(device,)) as thread:
        if int(thread.submit(api.cudart().cudaHostRegister, tensor.data_ptr(), size, _FOR_ALL_DEVICES).result()):
            return None
    _sizes[tensor.data_ptr()] = size
    weakref.finalize(owner, _unregister, memory, tensor.data_ptr(), api, device, os.getpid()).atexit = False
    return tensor.untyped_storage()


def pin_in_place(tensors: list[Tensor], device: torch.device) -> None:
    """Move as many as the budget allows into pinned memory, one at a time. Each stays the same object.

    A tensor whose memory anything else uses stays where it is, so that writes through that alias still reach it.
    """
    budget = remaining_budget()
    for tensor in tensors:
        size, layout = tensor.nbytes, (tensor.storage_offset(), tensor.shape, tensor.stride())
        is_whole = tensor.untyped_storage().nbytes() == size
        if size > budget or not is_whole or not is_sole_owner(tensor) or tensor.is_shared() or tensor.is_pinned():
            continue
        if (storage := allocate(size, device)) is None:
            return
        budget -= size
        storage.copy_(tensor.untyped_storage())
        with torch.inference_mode(tensor.is_inference()):
            tensor.set_(storage, *layout)


def _cuda_api(device: torch.device) -> Any:
    """Only CUDA and ROCm can register memory."""
    return torch.cuda if device.type == "cuda" else None


def _unregister(memory: mmap.mmap, address: int, api: Any, device: torch.device, pid: int) -> None:
    """`memory` is an argument so that it stays mapped until this returns."""
    if os.getpid() == pid:
        with api.device(device):
            api.synchronize(device)  # torch's allocator does not know this memory, so it tracks no copy from it.
            api.cudart().cudaHostUnregister(address)
    _sizes.pop(address, None)
