"""The collective operations as free functions over all ranks."""

from __future__ import annotations

from typing import Any

from paceline._internal.runtime.active_iterations import ACTIVE_ITERATIONS
from paceline._internal.runtime.distributed import collectives
from paceline._internal.runtime.process import current


def gather(tensor: Any) -> Any:
    """Join every rank's tensors along the first dimension, which may differ in length.

    Args:
        tensor: A tensor, or tensors in any nesting of lists, tuples and dicts.
    """
    return collectives.gather(current().world, tensor, contribute=ACTIVE_ITERATIONS.join_collective())


def gather_object(object: Any) -> Any:
    """Join every rank's picklable objects into one list.

    Args:
        object: A list or tuple of objects. Anything else gives one entry per rank.
    """
    return collectives.gather_object(current().world, object, contribute=ACTIVE_ITERATIONS.join_collective())


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """Reduce each tensor over the ranks, and return the result on all of them.

    Args:
        tensor: A tensor, or tensors in any nesting of lists, tuples and dicts.
        reduction: `"sum"`, `"mean"`, `"max"` or `"min"`. `"none"` reduces nothing.
        scale: A factor for the result.
    """
    ACTIVE_ITERATIONS.join_collective()
    return collectives.reduce(current().world, tensor, reduction, scale)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite each tensor, in place, with that of one rank.

    Args:
        tensor: A tensor, or tensors in any nesting of lists, tuples and dicts.
        from_process: The rank whose values all get.
    """
    ACTIVE_ITERATIONS.join_collective()
    return collectives.broadcast(current().world, tensor, from_process)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Overwrite a list, in place, with that of one rank.

    Args:
        object_list: A list of picklable objects.
        from_process: The rank whose objects all get.
    """
    ACTIVE_ITERATIONS.join_collective()
    return collectives.broadcast_object_list(current().world, object_list, from_process)


def pad_across_processes(tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
    """Pad each tensor to the greatest length that any rank has.

    Args:
        tensor: A tensor, or tensors in any nesting of lists, tuples and dicts.
        dim: The dimension to pad.
        pad_index: The value to pad with.
        pad_first: Pad at the start instead of the end.
    """
    ACTIVE_ITERATIONS.join_collective()
    return collectives.pad_across_processes(current().world, tensor, dim, pad_index, pad_first)


def wait_for_everyone() -> None:
    """Return when every rank has called this."""
    ACTIVE_ITERATIONS.join_collective()
    current().world.barrier()
