"""The loader that `prepare` returns."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader

from paceline._internal.core.errors import UsageError
from paceline._internal.core.nested import send_to_device
from paceline._internal.data.batch_info import BatchInfo, InfoAndBatch, Snapshot
from paceline._internal.data.device_prefetch import BatchMover
from paceline._internal.data.iteration import LoaderIteration, LoaderListener, active_iterations
from paceline._internal.data.loader_attributes import LoaderAttributes
from paceline._internal.data.loader_state import LoaderState
from paceline._internal.data.origin import Origin
from paceline._internal.data.sampler_state import Order
from paceline._internal.data.samplers import sampler_chain
from paceline._internal.data.sources.base import BatchSource, SourceStart
from paceline._internal.runtime import process, rng
from paceline._internal.runtime.distributed.group import Group

_Loader = TypeVar("_Loader", bound="PreparedLoader")
_OLD_NAMES = {"feed": "batch_source", "is_undivided": "is_unsharded"}  # In pickles of version 0.1.


class PreparedLoader(LoaderAttributes, DataLoader[Any]):
    """Yields this rank's batches, on its device. Settings are those of `base_dataloader`, and can be set here.

    Attributes:
        connected: False where this process only plays a rank, and has no peers to talk to.
        choose_seed: Set under `global_batch_size`. Gives the seed of all epochs, when it is first needed.
        training_error: Why this loader can only be used for evaluation, if so.
        joined: The loader is inside `join_uneven_inputs`.
        number: Its place among the loaders that its Accelerator has prepared.
        is_unsharded: The loader was never prepared, and only skips batches.
        preload: Starts the transfer of the batch that is read ahead.
        uses_side_stream: Copy batches without making the host wait, if the device has streams.
    """

    batch_source: BatchSource
    progress: LoaderState
    device: torch.device | None = None
    rng_types: Sequence[Any] = ()
    non_blocking = False
    connected = True
    skip_batches = 0
    owner: LoaderListener | None = None
    choose_seed: Any = None
    training_error: Exception | None = None
    joined = False
    is_unsharded = False
    number = 0
    preload: Callable[[Any], Any] | None = None
    uses_side_stream = True

    @classmethod
    def around(cls: type[_Loader], batch_source: BatchSource, **attributes: Any) -> _Loader:
        loader = cls.__new__(cls)
        vars(loader).update(attributes, batch_source=batch_source, progress=LoaderState(Order(batch_source.loader)))
        return loader

    @property
    def base_dataloader(self) -> DataLoader[Any]:
        return self.batch_source.loader

    def __getattr__(self, name: str) -> Any:
        if name == "batch_source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.batch_source.loader, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"owner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update((_OLD_NAMES.get(name, name), value) for name, value in state.items())

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = name in vars(self.batch_source.loader) or name == "multiprocessing_context"
        if is_setting and name not in vars(self):
            setattr(self.batch_source.loader, name, value)
            self.batch_source.forget_workers()
        else:
            super().__setattr__(name, value)

    @property
    def iteration(self) -> int:
        """The epoch under way, or else the next."""
        current, epoch = active_iterations.over(self), self.progress.epoch
        is_on_last_batch = current is not None and current.upcoming is None and epoch == current.epoch + 1
        return epoch - is_on_last_batch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch comes next, and tell the samplers and the dataset. Without this call, epochs are counted.

        Args:
            epoch: Its number, from 0.
        """
        self.progress.set_epoch(epoch)
        self.progress.is_epoch_given = True

    @property
    def total_batch_size(self) -> int | None:
        """The samples in one batch of every rank together."""
        sharder = self.batch_source.sharder
        return None if sharder.batch_size is None else int(sharder.batch_size * sharder.batches_per_round)

    @property
    def total_dataset_length(self) -> int:
        dataset = getattr(self.batch_source.sharder, "dataset", self.dataset)
        return int(dataset.total_length) if hasattr(dataset, "total_length") else len(cast(Sized, dataset))

    def get_sampler(self) -> Any:
        """The sampler that decides the order."""
        return sampler_chain(self.batch_source.loader)[-1]

    def __len__(self) -> int:
        sharder = self.batch_source.sharder
        if sharder.step_samples is not None and sharder.batches_per_step is None:
            length = sum(math.ceil(size / sharder.num_processes) for size in self._step_sizes())
        else:
            length = len(self.batch_source)
        return max(0, length - self.skip_batches)

    def count_steps(self) -> int:
        """The optimizer steps of an epoch under `global_batch_size`."""
        per_step = self.batch_source.sharder.batches_per_step
        return len(self._step_sizes()) if per_step is None else math.ceil(self.batch_source.total_batches() / per_step)

    def report_to(self, owner: LoaderListener) -> None:
        self.owner = owner

    @contextmanager
    def joining(self, even_batches: bool | None) -> Iterator[None]:
        """Inside the block, ranks may get different numbers of batches, and do not wait for each other."""
        sharder = self.batch_source.sharder
        was_even = sharder.even_batches
        self.joined, sharder.even_batches = True, was_even if even_batches is None else even_batches
        try:
            yield
        finally:
            self.joined, sharder.even_batches = False, was_even

    def skipping(self: _Loader, batches: int) -> _Loader:
        """The same loader, starting at an absolute position of the epoch."""
        clone = type(self).__new__(type(self))
        vars(clone).update(vars(self), skip_batches=batches, _last_round=None)
        pending = self.progress.pending
        if pending is not None and pending["consumed"]:
            self.progress.load_state_dict(pending, pending["processes"], position=False)
        return clone

    def state_dict(self) -> dict[str, Any]:
        """The epoch, the order and the position, as this rank sees them."""
        return self.progress.state_dict(self.batch_source.sharder.num_processes)

    def load_state_dict(self, state_dict: dict[str, Any], position: bool = True) -> None:
        """Make the next iteration continue from a saved state.

        Args:
            state_dict: What `state_dict` returned.
            position: Pass False to repeat the saved epoch's order from its start.
        """
        self.progress.load_state_dict(state_dict, self.batch_source.sharder.num_processes, position)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.batches()

    def batches(self, pad: bool = True) -> Iterator[Any]:
        """One iteration. With `pad=False`, no batch mixes real and repeated samples."""
        origin = Origin()
        has_batches = self.owner is None or self.owner.iteration_requested(self, origin)
        iterator = self._iterate(pad, origin, has_batches)
        origin.watch(iterator)
        return iterator

    def _iterate(self, pad: bool, origin: Origin, has_batches: bool) -> Iterator[Any]:
        if not has_batches:
            return
        origin.begin()
        if self.owner is not None:
            self.owner.iteration_begins(self, origin)
        if self._leave_spent_epoch():
            return
        outer = active_iterations.over(self)
        outer = outer if outer is not None and outer.is_trained_on else None
        # At exit, Python closes a live iterator after it has emptied this module's names.
        is_finalizing = sys.is_finalizing
        random_before = None if self.choose_seed is None else rng.capture(self.device)
        current, items, item, stop = self._begin(pad, origin)
        mover = BatchMover.to(self.device, self.non_blocking, self.pin_memory) if self.uses_side_stream else None
        if (preload := self.preload if mover is None else mover.start) is not None:
            items = ((info, preload(batch)) for info, batch in items)
        watches_randomness = current.seed is None and not self.num_workers
        try:
            while item is not None:
                info, batch = item
                if watches_randomness:
                    item, watches_randomness = _read_noting_randomness(items, current)
                else:
                    item = next(items, None)
                if not current.admits(info):
                    continue
                if mover is not None:
                    batch = mover.finish(batch)
                elif self.device is not None:
                    batch = send_to_device(batch, self.device, self.non_blocking)
                is_complete = False
                try:
                    self._enter(current, info, batch, item)
                    yield batch
                    is_complete = True
                finally:
                    if is_complete or not is_finalizing():
                        if self.owner is not None:
                            self.owner.batch_ends(current, is_complete)
                        current.answer_idle_ranks()  # Only now, since a callback may have communicated.
                if stop is not None and info.after >= stop and item is not None:
                    return
            current.is_exhausted = True
            self.progress.finish(current)
        finally:
            if not is_finalizing():
                self._close(current, outer, random_before)

    def _close(
        self, current: LoaderIteration, outer: LoaderIteration | None, random_before: rng.RandomState | None
    ) -> None:
        """An iteration that did not train, such as a peek or an evaluation, leaves a training run as it found it."""
        current.is_closed = True
        self._note_end(current)
        active_iterations.discard(current)
        if current.seed is not None and current.trained:
            beside = active_iterations.latest_of(self.owner) if current.is_exhausted else None
            if beside is not None and beside.seed is not None and current.origin.is_cycled():
                # In `zip(a, cycle(b))` the loop goes on, and has just got a batch of `a`.
                beside.trained = True
                self._seed_batch(beside)
            else:
                self.seed_after_loop(current.seed)
        elif random_before is not None and not current.is_trained_on:
            rng.restore(random_before, self.device)
        if current.seed is not None and not self.skip_batches:
            self.progress.note_close(current)
        if outer is not None and not outer.is_closed and not current.trained and outer not in active_iterations:
            self.progress.return_to(outer)
            active_iterations.activate(outer)
        if self.owner is not None:
            self.owner.iteration_ends(current)

    def seed_after_loop(self, seed: int) -> None:
        rng.reseed(rng.derive_seed(seed, "after", rng.seed_offset()), self.device)

    def _seed_batch(self, current: LoaderIteration) -> None:
        if current.seed is not None:
            rng.reseed(rng.derive_seed(current.seed, "batch", current.info.position), self.device)

    def _enter(self, current: LoaderIteration, info: BatchInfo, batch: Any, upcoming: InfoAndBatch | None) -> None:
        current.info, current.upcoming = info, upcoming and upcoming[0]
        current.snapshot = info.snapshot or current.snapshot
        current.samples += info.size
        current.had_repeats |= info.real < info.size
        if upcoming is None:
            self.progress.finish(current)
        active_iterations.activate(current)
        self._seed_batch(current)
        if self.owner is not None:
            self.owner.batch_begins(current, batch)

    def _leave_spent_epoch(self) -> bool:
        """After a save on an epoch's last batch, an empty iteration lets the code after the loop run."""
        progress, saved = self.progress, self.progress.pending
        if saved is None or not saved.get("is_spent") or progress.next_epoch() != saved["epoch"]:
            return False
        seed = self._seed_epoch(saved["epoch"])
        progress.set_epoch(saved["epoch"])
        progress.order.load_state_dict(saved["order"])
        progress.epoch, progress.pending = saved["epoch"] + 1, None
        progress.is_epoch_given = False
        if seed is not None:
            self.seed_after_loop(saved.get("seed_after") or seed)
        return True

    def _begin(
        self, pad: bool, origin: Origin
    ) -> tuple[LoaderIteration, Iterator[InfoAndBatch], InfoAndBatch | None, int | None]:
        """Returns the iteration, its batches, the first of them, and the position at which it ends early."""
        progress = self.progress
        is_epoch_given = progress.begin_epoch()
        saved, progress.pending = progress.pending or {}, None
        peers = process.current().world if self.connected else Group()
        if saved:
            progress.order.load_state_dict(saved["order"])
        seed = self._seed_epoch(progress.epoch)
        if seed is None:
            self._synchronize(peers)
        current = progress.unfinished = LoaderIteration(self, progress.epoch, peers, seed, self.joined)
        current.origin, current.is_epoch_given = origin, is_epoch_given
        current.is_continued = saved.get("is_continued", False)
        current.may_reshuffle = not (is_epoch_given or progress.order.script_may_set_epoch)
        current.order_at_start = progress.order.state_dict()
        start = SourceStart(peers, seed, self.skip_batches, pad=pad, joined=self.joined, epoch=progress.epoch)
        if saved.get("consumed"):
            start.consumed, start.step_start = saved["consumed"], saved["step_start"]
            current.snapshot = start.snapshot = Snapshot(*saved["snapshot"]) if saved.get("snapshot") else None
        if saved.get("random_at_start") is None:
            current.random_at_start = rng.capture() if seed is None else None
            items = self.batch_source.open(start)
            return current, items, next(items, None), saved.get("stop")
        # Draw the order, and the batch that had been read ahead, with the generators as they were then.
        current.random_at_start = saved["random_at_start"]
        skipped = start.consumed or self.skip_batches * self.batch_source.sharder.batches_per_round
        if saved.get("random_before_read") and skipped == (saved["consumed"] or saved.get("skipped_before_read")):
            start.on_arrival = lambda: rng.restore(saved["random_before_read"])
        with rng.preserved():
            rng.restore(saved["random_at_start"])
            items = self.batch_source.open(start)
            first = next(items, None)
        if saved.get("generators_after_read"):
            current.is_interrupted = True
            progress.order.load_state_dict({"generators": saved["generators_after_read"], "seeds": [], "samplers": []})
        return current, items, first, saved.get("stop")

    def _synchronize(self, peers: Group) -> None:
        for kind in self.rng_types:
            if str(kind) == "generator":
                self.progress.order.synchronize(peers)
            else:
                rng.synchronize(peers, kind)

    def _seed_epoch(self, epoch: int) -> int | None:
        if self.choose_seed is None:
            return None
        if self.progress.seed is None:
            self.progress.seed = self.choose_seed()
        seed = cast(int, self.progress.seed)
        self.progress.order.seed(seed, epoch)
        return rng.derive_seed(seed, epoch)

    def _step_sizes(self) -> list[int]:
        """Draws the epoch's order ahead of time, and leaves no trace of that."""
        if self.choose_seed is None:
            raise UsageError("Only a loader prepared under global_batch_size is divided into steps.")
        progress, order = self.progress, self.progress.order
        under_way = active_iterations.over(self)
        epoch = under_way.epoch if under_way else progress.next_epoch()
        if under_way is None:
            progress.set_epoch(epoch)
        before = order.state_dict()
        try:
            order.set_epoch(epoch)
            return self.batch_source.step_sizes(cast(int, self._seed_epoch(epoch)))
        finally:
            order.set_epoch(epoch)
            order.load_state_dict(before)


def _read_noting_randomness(
    items: Iterator[InfoAndBatch], current: LoaderIteration
) -> tuple[InfoAndBatch | None, bool]:
    """Read ahead. If reading draws random numbers, keep the state from before, so that a resumed run can repeat it."""
    before = rng.capture()
    item = next(items, None)
    is_random = current.random_before_read is not None or not rng.is_unchanged(before)
    current.random_before_read = before if is_random else None
    return item, is_random
