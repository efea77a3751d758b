"""Private attributes of torch's loaders and samplers."""

from __future__ import annotations

from typing import Any


def forget_iteration(loader: Any) -> None:
    """Make a copy of a `DataLoader` start workers of its own, and not expect the length that the original gave."""
    vars(loader).update(_iterator=None, _IterableDataset_len_called=None)


def given_num_samples(sampler: Any) -> int | None:
    """A `RandomSampler`'s argument. Its public `num_samples` stands in the dataset's length for None."""
    given: int | None = vars(sampler)["_num_samples"]
    return given
