"""Private attributes of torch's loaders and samplers."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

_worker_queues: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """`iter(loader)`, whose workers end at once even if it is freed as part of a reference cycle.

    The garbage collector would close their queues first, and torch then waits 5 s for each worker.
    """
    iterator = iter(loader)
    if queues := getattr(iterator, "_index_queues", None):
        _worker_queues[iterator] = queues
    return iterator


def forget_iteration(loader: Any) -> None:
    """Make a copy of a `DataLoader` start workers of its own, and not expect the length that the original gave."""
    vars(loader).update(_iterator=None, _IterableDataset_len_called=None)


def given_num_samples(sampler: Any) -> int | None:
    """A `RandomSampler`'s argument. Its public `num_samples` stands in the dataset's length for None."""
    given: int | None = vars(sampler)["_num_samples"]
    return given
