"""Copying state to host memory, so that training can go on while it is written."""

from __future__ import annotations

import copy
import gc
from collections import defaultdict
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from paceline._internal.checkpoint.serialization import identity, is_plain_tensor
from paceline._internal.core.nested import tensors_in
from paceline._internal.runtime import pinned_memory
from paceline._internal.runtime.transfers import Download, Link, link_to

T = TypeVar("T")
_Kind = tuple[torch.Size, torch.dtype]
_ALIGNMENT = 64


class Stager:
    """Keeps the memory of one copy from save to save: filling fresh pages takes several times as long as copying.

    Tensors on an accelerator go into one block of pinned memory, as far as the budget for that reaches, and the host
    does not wait for them. All others are copied into ordinary buffers at once.
    """

    # Defaults, since older pickles lack these two.
    _pinned: torch.UntypedStorage | None = None
    _downloads: tuple[Download, ...] = ()

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Stager, ()

    def release(self) -> None:
        self.wait()
        self._buffers, self._downloads = [], ()
        self._free_pinned()

    def take(self, state: T) -> T:
        """A deep copy of the state as it is now. Its tensors may be read after `wait`, and until the next `take`."""
        self.wait()
        tensors = tensors_in(state)
        identities = {id(tensor): identity(tensor) for tensor in tensors if is_plain_tensor(tensor)}
        sources = {identities[id(tensor)]: tensor for tensor in tensors if id(tensor) in identities}
        links = {key: link for key, each in sources.items() if each.numel() and (link := link_to(each.device))}
        pinned = self._pinned_for({key: sources[key] for key in links})
        others = {key: source for key, source in sources.items() if key not in pinned}
        self._buffers = self._buffers_for(list(others.values()))
        copies = dict(zip(others, self._buffers, strict=True)) | pinned
        memo: dict[int, Any] = {number: copies[key] for number, key in identities.items()}
        for tensor in tensors:
            if id(tensor) not in memo:
                memo[id(tensor)] = tensor.detach().to("cpu", copy=True)
        staged = copy.deepcopy(state, memo)
        queued: dict[Link, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for key, buffer in pinned.items():
            queued[links[key]].append((buffer, sources[key]))
        with torch.no_grad():
            for key, source in others.items():
                copies[key].copy_(source)
            # These come last, since a blocking copy would wait for them.
            self._downloads = tuple(Download(link, pairs) for link, pairs in queued.items())
        return staged

    def wait(self) -> None:
        for download in self._downloads:
            download.wait()

    def _pinned_for(self, sources: dict[Any, Tensor]) -> dict[Any, Tensor]:
        if not sources:
            return {}
        present = 0 if self._pinned is None else self._pinned.nbytes()
        room, starts, end = present + pinned_memory.remaining_budget(), {}, 0
        for key, source in sources.items():
            if end + (size := -(-source.nbytes // _ALIGNMENT) * _ALIGNMENT) <= room:
                starts[key], end = end, end + size
        if end > present:
            self._free_pinned()  # Before anything is allocated, so that there are never two copies.
            self._pinned = pinned_memory.allocate(end, next(iter(sources.values())).device)
        if self._pinned is None:
            return {}
        with torch.inference_mode(False):
            # Each gets a storage of its own, or torch.save would write the whole block for it.
            return {
                key: torch.empty(0, dtype=sources[key].dtype, device="cpu")
                .set_(self._pinned[start : start + sources[key].nbytes])
                .view(sources[key].shape)
                for key, start in starts.items()
            }

    def _free_pinned(self) -> None:
        if self._pinned is not None:
            self._pinned = None
            gc.collect()  # In torch 2.9, torch.save leaves what it has written in a reference cycle.

    def _buffers_for(self, sources: list[Tensor]) -> list[Tensor]:
        spare: dict[_Kind, list[Tensor]] = defaultdict(list)
        for buffer in self._buffers:
            spare[buffer.shape, buffer.dtype].append(buffer)
        self._buffers = []
        kinds = [(source.shape, source.dtype) for source in sources]
        reused = [spare[kind].pop() if spare[kind] else None for kind in kinds]
        spare.clear()  # Before anything is allocated, as above.
        return [_allocate(*kind) if old is None else old for kind, old in zip(kinds, reused, strict=True)]


def _allocate(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        if not shape.numel():
            return torch.empty(shape, dtype=dtype, device="cpu")
        # NumPy asks Linux for huge pages, which are much quicker to fill for the first time.
        return torch.frombuffer(np.empty(shape.numel() * dtype.itemsize, np.uint8).data, dtype=dtype).view(shape)
