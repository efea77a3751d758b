"""Long-lived pinned memory of an exact size, within this rank's budget.

torch's pinned allocator rounds each size up to a power of two and keeps what is freed, which could double the memory
of offloaded weights. So this module maps memory itself, and registers it with CUDA until the last tensor in it is gone.
"""

from __future__ import annotations

import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline._internal.core.resources import total_ram
from paceline._internal.core.settings.offloading import PINNED_MEMORY_FRACTION
from paceline._internal.core.torch_private.storage import is_sole_owner
from paceline._internal.runtime.environments.detect import detect_local_size

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
_sizes: dict[int, int] = {}  # By address. It has no lock, because the garbage collector may change it at any time.
_unused: list[_Block] = []


class _Block(NamedTuple):
    """Registered memory. It must stay mapped for as long as it is registered."""

    memory: mmap.mmap
    address: int
    api: Any
    device: torch.device


def remaining_budget() -> int:
    _unregister_unused()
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
    if not _register(tensor, api, device):
        return None
    _sizes[tensor.data_ptr()] = size
    weakref.finalize(owner, _release, _Block(memory, tensor.data_ptr(), api, device), os.getpid()).atexit = False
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


def _register(tensor: Tensor, api: Any, device: torch.device) -> bool:
    """A failure leaves an error behind in its thread, which the next kernel launch there would report as its own."""
    arguments = tensor.data_ptr(), tensor.nbytes, _FOR_ALL_DEVICES
    try:
        with ThreadPoolExecutor(1, initializer=api.set_device, initargs=(device,)) as thread:
            return not int(thread.submit(api.cudart().cudaHostRegister, *arguments).result())
    except RuntimeError:  # Pools take no work once the main thread has ended.
        return False


def _release(block: _Block, pid: int) -> None:
    if os.getpid() == pid:  # A forked child must not call CUDA.
        _unused.append(block)
        _unregister_unused()


def _unregister_unused() -> None:
    """The garbage collector may call this while a CUDA graph is captured, which a wait for the device would break."""
    for block in _unused.copy():
        api = block.api
        with api.device(block.device):
            # Only one caller gets the size, if there are several threads.
            if not api.is_current_stream_capturing() and _sizes.pop(block.address, 0):
                api.synchronize(block.device)  # torch's allocator does not know this memory, and tracks no copy of it.
                api.cudart().cudaHostUnregister(block.address)
                _unused.remove(block)
