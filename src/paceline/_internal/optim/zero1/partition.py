"""Which rank updates which parameter."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch

from paceline._internal.core.errors import UnsupportedError


class ParamPartition(dict[torch.Tensor, int]):
    """The rank of each parameter's owner. Every rank comes to the same answer, and an answer never changes.

    Args:
        totals: The elements that each rank owns in all optimizers, which all hold this list.
    """

    def __init__(self, totals: list[int]) -> None:
        self._totals = totals
        self._loads = [0] * len(totals)

    def assign(self, parameters: Iterable[torch.Tensor]) -> None:
        """The largest first, each to the rank that has least."""
        new = [each for each in dict.fromkeys(parameters) if each not in self]
        if new:
            _require_separate_memory([*self, *new])
        for parameter in sorted(new, key=lambda each: -each.numel()):
            owner = min(range(len(self._loads)), key=lambda rank: (self._loads[rank], self._totals[rank]))
            self[parameter] = owner
            self._loads[owner] += parameter.numel()
            self._totals[owner] += parameter.numel()


def _require_separate_memory(parameters: list[torch.Tensor]) -> None:
    """One owner's update would overwrite the other's."""
    spans = sorted(
        (str(each.device), each.data_ptr(), each.data_ptr() + (each.nbytes if _is_dense(each) else 1))
        for each in parameters
        if each.numel()
    )
    for (device, _, end), (next_device, start, _) in itertools.pairwise(spans):
        if device == next_device and start < end:
            raise UnsupportedError(
                "Two of the optimizer's parameters share memory, so shard_optimizer cannot give them to different "
                "ranks. Tie weights by using one Parameter twice, as in head.weight = embedding.weight."
            )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)).is_contiguous()
