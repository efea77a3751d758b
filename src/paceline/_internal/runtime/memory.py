"""Giving memory back, and finding a batch size that fits."""

from __future__ import annotations

import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch

from paceline._internal.core.errors import PacelineError, UsageError
from paceline._internal.runtime import process
from paceline._internal.runtime.batch_size_finder.oom_vote import LONGEST_ATTEMPT, Attempt
from paceline._internal.runtime.batch_size_finder.resync import OptimizerSteps
from paceline._internal.runtime.devices import accelerator_type
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.new_groups import another_cpu_group

_VOTE = "find_executable_batch_size, to agree on the next size"
_OUT_OF_MEMORY_SIGNS = (
    " out of memory",
    "CUDNN_STATUS_NOT_SUPPORTED",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "can't allocate memory",
    "not enough memory",
)


def clear_device_cache(garbage_collection: bool = False) -> None:
    """Return the accelerator's cached, unused memory to the system."""
    if garbage_collection:
        gc.collect()
    device_type = accelerator_type()
    if device_type is not None:
        torch.get_device_module(device_type).empty_cache()


def release_memory(*objects: Any) -> list[None]:
    """Collect garbage and clear the device's cache. Assign the result over the objects, to drop them."""
    released = [None] * len(objects)
    del objects
    clear_device_cache(garbage_collection=True)
    return released


def should_reduce_batch_size(exception: BaseException) -> bool:
    """Whether an exception means that memory ran out."""
    if isinstance(exception, (torch.OutOfMemoryError, PacelineError)):
        return isinstance(exception, torch.OutOfMemoryError)  # Paceline's errors may tell of an earlier shortage.
    return isinstance(exception, RuntimeError) and any(sign in str(exception) for sign in _OUT_OF_MEMORY_SIGNS)


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Decorate `function(batch_size, ...)` so that it is tried with smaller batches while memory runs out.

    Each failure takes a tenth off the size, unless `reduce_batch_size_fn()` gives the next one. Every process must
    call the function: if memory runs out on one, all stop at their next collective and try again with one size.
    """
    if function is None:
        return functools.partial(
            find_executable_batch_size,
            starting_batch_size=starting_batch_size,
            reduce_batch_size_fn=reduce_batch_size_fn,
        )
    batch_size = starting_batch_size

    def search(*args: Any, **kwargs: Any) -> Any:
        nonlocal batch_size
        try:
            inspect.signature(function).bind(batch_size, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{error}. The decorator supplies the batch size: call the function without it.") from None
        voters, steps = _voters(), OptimizerSteps()
        while batch_size > 0:
            clear_device_cache(garbage_collection=True)
            attempt = Attempt(voters, should_reduce_batch_size, f"at batch size {batch_size}")
            with steps.counting():
                result = attempt.run(functools.partial(function, batch_size, *args, **kwargs))
            if not attempt.short_ranks:
                return result
            steps.compare(voters, attempt.news)
            smaller = reduce_batch_size_fn() if reduce_batch_size_fn else int(batch_size * 0.9)
            batch_size = min(voters.all_gather_object(_VOTE, smaller))
        raise UsageError("Memory ran out at every batch size. Use a smaller model, shorter inputs or sharding.")

    return search


def _voters() -> Group:
    """A channel of their own, so that a vote is never mistaken for a collective that another process is stuck in."""
    if process.place().size == 1:
        return Group()
    device = process.current().world.device
    own = torch.distributed.new_group(timeout=LONGEST_ATTEMPT)
    return another_cpu_group(process.current().world) or Group.of(own, own, device)
