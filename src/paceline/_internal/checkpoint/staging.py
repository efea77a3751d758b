"""Copying state to host memory, so that training can go on while it is written."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any, TypeVar

import numpy as np
import torch

from paceline._internal.checkpoint.serialization import identity, is_plain_tensor
from paceline._internal.core.nested import tensors_in

T = TypeVar("T")
_Kind = tuple[torch.Size, torch.dtype]


class Stager:
    """Keeps the memory of one copy from save to save: filling fresh pages takes several times as long as copying."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def release(self) -> None:
        self._buffers = []

    def take(self, state: T) -> T:
        """A deep copy, which is valid until the next call."""
        tensors = tensors_in(state)
        identities = {id(tensor): identity(tensor) for tensor in tensors if is_plain_tensor(tensor)}
        sources = {identities[id(tensor)]: tensor for tensor in tensors if id(tensor) in identities}
        self._buffers = self._buffers_for(list(sources.values()))
        copies = dict(zip(sources, self._buffers, strict=True))
        with torch.no_grad():
            for key, source in sources.items():
                copies[key].copy_(source)
        memo: dict[int, Any] = {number: copies[key] for number, key in identities.items()}
        for tensor in tensors:
            if id(tensor) not in memo:
                memo[id(tensor)] = tensor.detach().to("cpu", copy=True)
        return copy.deepcopy(state, memo)

    def _buffers_for(self, sources: list[torch.Tensor]) -> list[torch.Tensor]:
        spare: dict[_Kind, list[torch.Tensor]] = defaultdict(list)
        for buffer in self._buffers:
            spare[buffer.shape, buffer.dtype].append(buffer)
        self._buffers = []
        kinds = [(source.shape, source.dtype) for source in sources]
        reused = [spare[kind].pop() if spare[kind] else None for kind in kinds]
        spare.clear()  # Before anything is allocated, so that there are never two copies.
        return [_allocate(*kind) if old is None else old for kind, old in zip(kinds, reused, strict=True)]


def _allocate(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        if not shape.numel():
            return torch.empty(shape, dtype=dtype, device="cpu")
        # NumPy asks Linux for huge pages, which are much quicker to fill for the first time.
        return torch.frombuffer(np.empty(shape.numel() * dtype.itemsize, np.uint8).data, dtype=dtype).view(shape)
