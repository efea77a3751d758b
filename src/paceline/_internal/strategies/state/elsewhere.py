"""Marking the tensors of a state that only other ranks have, such as the weights of a pipeline's other stages."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_MARK = "_paceline_elsewhere"


def held_elsewhere(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor on the meta device. Saving leaves it to the ranks that have its values, and loading passes over it."""
    outline = torch.empty(tuple(shape), dtype=dtype, device="meta")
    vars(outline)[_MARK] = True
    return outline


def is_elsewhere(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _MARK in vars(value)
