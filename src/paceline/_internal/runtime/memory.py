"""Giving memory back, and telling when it has run out."""

from __future__ import annotations

import gc
from typing import Any

import torch

from paceline._internal.core.errors import PacelineError
from paceline._internal.runtime.devices import accelerator_type
from paceline._internal.runtime.watchdog.watchdog import release_sampled_frame

_OUT_OF_MEMORY_SIGNS = (
    " out of memory",
    "CUDNN_STATUS_NOT_SUPPORTED",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "can't allocate memory",
    "not enough memory",
)


def clear_device_cache(garbage_collection: bool = False) -> None:
    """Return the accelerator's cached, unused memory to the system.

    Args:
        garbage_collection: Run Python's garbage collector first, which frees tensors that only cycles hold.
    """
    release_sampled_frame()
    if garbage_collection:
        gc.collect()
    device_type = accelerator_type()
    if device_type is not None:
        torch.get_device_module(device_type).empty_cache()


def release_memory(*objects: Any) -> list[None]:
    """Collect garbage and clear the device's cache.

    Args:
        *objects: What to let go of. Assign the result over them, as in `a, b = release_memory(a, b)`.
    """
    released = [None] * len(objects)
    del objects
    clear_device_cache(garbage_collection=True)
    return released


def should_reduce_batch_size(exception: BaseException) -> bool:
    """Whether an exception means that memory ran out.

    Args:
        exception: The exception that a step has raised.
    """
    if isinstance(exception, (torch.OutOfMemoryError, PacelineError)):
        return isinstance(exception, torch.OutOfMemoryError)  # Paceline's errors may tell of an earlier shortage.
    return isinstance(exception, RuntimeError) and any(sign in str(exception) for sign in _OUT_OF_MEMORY_SIGNS)
