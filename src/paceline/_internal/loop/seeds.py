"""Choosing each loader's seed under `global_batch_size`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline._internal.data.samplers import sampler_chain
from paceline._internal.runtime import process
from paceline._internal.runtime.rng import derive_seed, is_derived


class LoaderSeeds:
    """Seeds are chosen at a loader's first use, so `set_seed` may come after `prepare`.

    Attributes:
        base: torch's seed as the script last set it. Loaders reseed torch as they go, and that does not count.
    """

    def __init__(self, base: int | None = None) -> None:
        self.base = base
        self._loaders = 0

    def chooser(self, loader: DataLoader[Any], data_seed: int | None) -> Callable[[], int]:
        samplers = sampler_chain(loader) if isinstance(loader, DataLoader) else ()
        generators = (getattr(owner, "generator", None) for owner in (*samplers, loader))
        own = next((each.initial_seed() for each in generators if isinstance(each, torch.Generator)), None)
        self._loaders += 1
        return functools.partial(self._choose, self._loaders - 1, data_seed, own)

    def _choose(self, ordinal: int, data_seed: int | None, own: int | None) -> int:
        if self.base is None or not is_derived(torch.initial_seed()):
            self.base = torch.initial_seed()
        if data_seed is None and own is not None:
            return process.current().world.broadcast_object(own)
        seed = process.current().world.broadcast_object(self.base) if data_seed is None else data_seed
        # Two loaders of one length must not shuffle alike.
        return derive_seed(seed, "loader", ordinal) if ordinal else seed
