"""Finding a batch size that fits."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from paceline._internal.core.errors import UsageError
from paceline._internal.runtime import process
from paceline._internal.runtime.batch_size_finder.oom_vote import Attempt
from paceline._internal.runtime.batch_size_finder.resync import OptimizerSteps
from paceline._internal.runtime.distributed import new_groups
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.memory import clear_device_cache, should_reduce_batch_size

_voters_by_world: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Decorate a function so that it is called again with a smaller batch size whenever memory runs out.

    Every rank must call the function. If memory runs out on one rank during the first optimizer steps, the others stop
    at their next collective, and all try again with one size.

    Args:
        function: Takes the batch size as its first argument. The decorator supplies it.
        starting_batch_size: The size of the first attempt.
        reduce_batch_size_fn: Returns the next size to try. By default each failure takes a tenth off the size.

    Example:
        ```python
        import torch
        from paceline.utils import find_executable_batch_size


        @find_executable_batch_size(starting_batch_size=64)
        def train(batch_size):
            return torch.nn.Linear(8, 1)(torch.ones(batch_size, 8)).mean()


        loss = train()
        ```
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
        steps = OptimizerSteps()
        with voting_group() as voters:
            while batch_size > 0:
                clear_device_cache(garbage_collection=True)
                attempt = Attempt(voters, should_reduce_batch_size, f"at batch size {batch_size}")
                with steps.counting():
                    result = attempt.run(functools.partial(function, batch_size, *args, **kwargs))
                if not attempt.short_ranks:
                    return result
                steps.compare(voters, attempt.summary)
                smaller = reduce_batch_size_fn() if reduce_batch_size_fn else int(batch_size * 0.9)
                batch_size = min(voters.all_gather_object("find_executable_batch_size, to agree on a size", smaller))
        raise UsageError("Memory ran out at every batch size. Use a smaller model, shorter inputs or sharding.")

    return search


@contextlib.contextmanager
def voting_group() -> Iterator[Group]:
    """A process group of its own, so that a vote is never mistaken for a collective that another rank is stuck in."""
    if process.rank_info().size == 1:
        yield Group()
        return
    world = process.current().world
    voters = _voters_by_world.pop(world.device_group, None) or new_groups.another_cpu_group(world)
    if voters is None:
        voters = Group.of(own := dist.new_group(), own, world.device)
    yield voters
    _voters_by_world[world.device_group] = voters  # Not after an error, which may have left a vote unfinished.
