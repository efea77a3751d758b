"""Keeping a loader's order the same on every rank, and reproducing it later."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from paceline._internal.core.errors import UsageError
from paceline._internal.data.samplers import IterableDatasetShard, SeedableRandomSampler, sampler_chain
from paceline._internal.runtime import rng
from paceline._internal.runtime.distributed.group import Group

_PREDICTABLE = (BatchSampler, SequentialSampler, SeedableRandomSampler, DistributedSampler)
_KEEP_EPOCH_AS_GIVEN = (DistributedSampler, SeedableRandomSampler)


class _Counted(int):
    """An epoch that Paceline counted, which can be told from the same number set by the user."""


class Order:
    """The objects that decide a loader's order: its samplers and its dataset."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        dataset = loader.dataset
        self._samplers = sampler_chain(loader)
        self._owners = [dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset, *self._samplers]
        self._loader = loader
        self.extra_generator: torch.Generator | None = None
        self._epochs_seen = [0 if epoch is not None else None for epoch in self._epochs()]

    @property
    def may_draw_global_randomness(self) -> bool:
        return not all(
            type(sampler) in _PREDICTABLE or (type(sampler) is RandomSampler and sampler.generator is not None)
            for sampler in self._samplers
        )

    @property
    def script_may_set_epoch(self) -> bool:
        """Whether the script has a `set_epoch` of its own to call, which goes unnoticed if it repeats the number."""
        return any(hasattr(owner, "set_epoch") and not _is_seedable(owner) for owner in self._owners)

    def generators(self) -> list[torch.Generator]:
        found = (getattr(owner, "generator", None) for owner in self._owners if not _is_seedable(owner))
        return [generator for generator in (*found, self.extra_generator) if isinstance(generator, torch.Generator)]

    def set_epoch(self, epoch: int) -> None:
        for owner in self._owners:
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(_Counted(epoch) if isinstance(owner, _KEEP_EPOCH_AS_GIVEN) else epoch)
        self._epochs_seen = self._epochs()

    def note_own_changes(self) -> None:
        """Some samplers count epochs themselves. That is not the user speaking."""
        self._epochs_seen = self._epochs()

    def epoch_set_by_user(self) -> int | None:
        """The epoch given straight to a sampler or dataset, as in `sampler.set_epoch(5)`."""
        pairs = zip(self._epochs(), self._epochs_seen, strict=True)
        changed = (epoch for epoch, seen in pairs if epoch != seen or type(epoch) is not type(seen))
        return next((epoch and int(epoch) for epoch in changed if not isinstance(epoch, _Counted)), None)

    def seed(self, seed: int, epoch: int) -> None:
        """Make the order a function of `seed` and `epoch`."""
        for sampler in filter(_is_seedable, self._samplers):
            sampler.initial_seed = seed
        for index, generator in enumerate(self.generators()):
            generator.manual_seed(rng.derive_seed(seed, epoch, "generator", index))

    def synchronize(self, peers: Group) -> None:
        for generator in self.generators():
            rng.synchronize(peers, "generator", generator)

    def state_dict(self) -> dict[str, Any]:
        return {
            "generators": [generator.get_state() for generator in self._all_generators()],
            "seeds": [sampler.initial_seed for sampler in filter(_is_seedable, self._samplers)],
            "samplers": [sampler.state_dict() for sampler in self._stateful_samplers()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The number of ranks decides whether a plain shuffle has a generator, so the counts may differ.
        for generator, saved in zip(self._all_generators(), state["generators"], strict=False):
            generator.set_state(saved.cpu())
        for sampler, seed in zip(filter(_is_seedable, self._samplers), state["seeds"], strict=False):
            sampler.initial_seed = seed
        for sampler, saved in zip(self._stateful_samplers(), state["samplers"], strict=False):
            sampler.load_state_dict(saved)

    def _all_generators(self) -> list[torch.Generator]:
        return self.generators() + [generator for generator in [self._loader.generator] if generator is not None]

    def _stateful_samplers(self) -> list[Any]:
        return [each for each in self._samplers if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]

    def _epochs(self) -> list[int | None]:
        found = (getattr(owner, "epoch", None) if hasattr(owner, "set_epoch") else None for owner in self._owners)
        return [epoch if isinstance(epoch, int) else None for epoch in found]


def _is_seedable(sampler: object) -> bool:
    return isinstance(sampler, SeedableRandomSampler)


def seeded_draws(sampler: Iterable[Any], seed: int) -> Iterator[Any]:
    """Iterate, with the global generators set from `seed` and the position before each draw."""
    rng.reseed(seed)
    for position, batch in enumerate(sampler):
        yield batch
        rng.reseed(rng.derive_seed(seed, position))


def agreed_draws(sampler: Iterable[Any], peers: Group) -> Iterator[Any]:
    """Iterate. If the sampler shuffles with global generators that differ between ranks, follow the first."""
    before = rng.capture()
    iterator = iter(sampler)
    batches = itertools.chain(list(itertools.islice(iterator, 1)), iterator)
    operation = "the start of a shuffled loader"
    if rng.is_unchanged(before) or len(set(peers.all_gather_object(operation, rng.fingerprint(before)))) == 1:
        yield from batches
    elif isinstance(sampler, Sized):
        yield from peers.broadcast_object(list(batches))
    else:
        raise UsageError(
            f"{type(sampler).__name__} shuffles with global generators that differ between the ranks, so they "
            "would overlap. Give it a `generator` attribute to draw from, or a length, or use global_batch_size."
        )
