"""The collective operations as free functions over all processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paceline._internal.runtime.distributed import collectives
from paceline._internal.runtime.process import current

# Loaders listen here. A listener returns true if this process's batch is a filler that was handed out only so that
# it could take part.
listeners: list[Callable[[], bool]] = []


def announce() -> bool:
    """Say that the script is about to communicate. Returns whether this process has anything real to contribute."""
    return not sum(listener() for listener in listeners)


def gather(tensor: Any) -> Any:
    """Join every process's tensors along the first dimension, which may differ in length."""
    return collectives.gather(current().world, tensor, contribute=announce())


def gather_object(object: Any) -> Any:
    """Join every process's list of picklable objects. Anything but a list or tuple gives one entry per process."""
    return collectives.gather_object(current().world, object, contribute=announce())


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """The `sum`, `mean`, `max` or `min` of each tensor over the processes, times `scale`. `none` reduces nothing."""
    announce()
    return collectives.reduce(current().world, tensor, reduction, scale)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite each tensor, in place, with that of one process."""
    announce()
    return collectives.broadcast(current().world, tensor, from_process)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Overwrite a list, in place, with that of one process."""
    announce()
    return collectives.broadcast_object_list(current().world, object_list, from_process)


def pad_across_processes(tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
    """Pad each tensor along `dim` to the greatest length that any process has."""
    announce()
    return collectives.pad_across_processes(current().world, tensor, dim, pad_index, pad_first)


def wait_for_everyone() -> None:
    """Return when every process has called this."""
    announce()
    current().world.barrier()
