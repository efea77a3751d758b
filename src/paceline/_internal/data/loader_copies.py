"""Copies of the user's loader that do the reading. A copy keeps every setting, and a subclass's behaviour."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple, cast

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from paceline._internal.core.packages import require
from paceline._internal.core.torch_private.dataloader import forget_iteration
from paceline._internal.data.samplers import IterableDatasetShard
from paceline._internal.data.stream_agreement import Sketch, sketching, with_own_generators
from paceline._internal.runtime import rng


def variant(loader: DataLoader[Any], stateful: bool = False, **settings: Any) -> Any:
    """A copy of `loader` with some settings replaced, even those that torch freezes."""
    if stateful and not is_stateful(loader):
        module = require("torchdata.stateful_dataloader", "use_stateful_dataloader=True")
        loader_copy = module.StatefulDataLoader(loader.dataset)
        vars(loader_copy).update(vars(loader))
    else:
        loader_copy = copy.copy(loader)
    vars(loader_copy).update(settings)
    forget_iteration(loader_copy)
    return loader_copy


def is_stateful(loader: DataLoader[Any]) -> bool:
    return any(cls.__name__ == "StatefulDataLoader" for cls in type(loader).__mro__)


def has_own_iteration(loader: DataLoader[Any]) -> bool:
    """Whether a subclass's `__iter__` sees the batches, which must then not be wrapped."""
    return not type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))


class Tagged(NamedTuple):
    """A batch with a note that has travelled with it through a worker."""

    tag: Any
    batch: Any


class CollateTagged:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, item: Tagged) -> Tagged:
        return Tagged(item.tag, self.collate(item.batch))


class CollateCounted(CollateTagged):
    """Tags a batch with its number of samples, which packing collators hide."""

    def __call__(self, item: Any) -> Tagged:
        return Tagged(len(item), self.collate(item))


class SamplerProxy:
    """The sampler of a loader copy: it gives the indices that the batch source has chosen."""

    def __init__(self) -> None:
        self.requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests

    # With these, torchdata leaves the position to Paceline instead of skipping ahead a second time.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The proxy has no state."""


class Request(NamedTuple):
    indices: Any
    seed: int | None
    tag: Any


class _Proxy:
    """Stands in for a dataset, also in a `worker_init_fn` that reads or sets its attributes."""

    _dataset: Any

    def __init__(self, dataset: Any, **own: Any) -> None:
        vars(self).update(own, _dataset=dataset)

    def __getattr__(self, name: str) -> Any:
        if name in ("_dataset", "state_dict", "load_state_dict") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class RequestedSamples(_Proxy, Dataset[Any]):
    """Fetches the samples of a `Request`, seeded by it, in whichever worker gets it."""

    _batched: bool

    def __len__(self) -> int:
        return len(cast(Sized, self._dataset))

    def __getitem__(self, request: Request) -> Any:
        if request.seed is not None:
            rng.reseed(request.seed)
        if not self._batched:
            samples = self._dataset[request.indices]
        elif getattr(self._dataset, "__getitems__", None):
            samples = self._dataset.__getitems__(request.indices)
        else:
            samples = [self._dataset[index] for index in request.indices]
        return samples if request.tag is None else Tagged(request.tag, samples)


class SeededStream(_Proxy, IterableDataset[Any]):
    """Seeds each batch of a stream by its position, inside workers. `_seed` is a tensor that they share."""

    _seed: torch.Tensor
    _batch_size: int

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        position, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        seed = int(self._seed)
        rng.reseed(rng.derive_seed(seed, position))
        for count, sample in enumerate(self._dataset, start=1):
            yield sample
            if count % self._batch_size == 0:
                position += stride
                rng.reseed(rng.derive_seed(seed, position))


class ShardedStream(_Proxy, IterableDataset[Tagged]):
    """A rank's batches of samples, each with its `BatchInfo` and with sketches of the samples that were read for it.

    The stream draws from generators of its own: `_generators` in this process, and in a worker the shared `_seed`.
    """

    _shard: IterableDatasetShard
    _pad: bool
    _check_every: int
    _generators: rng.RandomState | None
    _seed: torch.Tensor | None

    def __iter__(self) -> Iterator[Tagged]:
        generators, worker = self._generators, get_worker_info()
        if worker is not None and self._seed is not None:
            with rng.seeded(int(self._seed) + worker.id):
                generators = rng.capture()
        sketches: list[Sketch] = []
        shard = copy.copy(self._shard)
        shard.dataset = sketching(shard.dataset, self._check_every, sketches, lambda sample: sample)
        read = functools.partial(shard.rank_batches, self._pad)
        for info, samples in read() if generators is None else with_own_generators(read, generators):
            yield Tagged((info, sketches.copy()), samples)
            sketches.clear()
