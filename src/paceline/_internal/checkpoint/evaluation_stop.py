"""Stopping on a signal in the middle of an evaluation.

An evaluation may run on one rank only, and may or may not communicate, so no collective can be added to its batches.
The ranks wait for each other in torch's key-value store instead, and go on unless all come to the same batch.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.distributed import DistError

from paceline._internal.checkpoint.training_state import TrainingState
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.data.iteration import LoaderIteration
from paceline._internal.runtime import rng

_PATIENCE = 2.0  # Seconds, beyond the time of two batches.
_MOST_TIMEOUTS = 3  # Per evaluation. After that, the others are taken to be elsewhere.
_POLLS_PER_SECOND = 1000  # Of all ranks together.
_stops = itertools.count(1)
_topic = "paceline/stop/0"  # The store outlives an Accelerator, so each stop has keys of its own.


class EvaluationStop:
    def __init__(self, run: TrainingState) -> None:
        self._run = run
        self._watched: dict[Any, torch.Tensor | None] = {}
        self._weights_after_step: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._ended_loaders: list[Any] = []
        self._at_epoch_end: tuple[list[Any], rng.RandomState] | None = None
        self._request: str | None = None
        self._evaluation, self._timeouts = "", 0
        self._latest_batch = self._latest_poll = 0.0

    def note_step(self) -> None:
        """Copy each optimizer's smallest parameter, to notice an evaluation that has swapped in averaged weights."""
        self._ended_loaders, self._at_epoch_end = [], None
        for optimizer in self._run.loop.prepared.optimizers:
            if optimizer not in self._watched:
                trained = (each for each in optimizer.parameters() if each.requires_grad and each.numel())
                self._watched[optimizer] = min(trained, key=lambda p: (p.grad is None, p.numel()), default=None)
        watched = (each for each in self._watched.values() if each is not None)
        self._weights_after_step = [(each, local_tensor(each.detach()).clone()) for each in watched]

    def note_epoch_end(self, current: LoaderIteration) -> None:
        self._ended_loaders.append(current.loader.progress)
        self._at_epoch_end = self._schedule(), rng.capture(self._run.loop.strategy.process.device)

    def all_ranks_stop(self, current: LoaderIteration, step: int, was_signalled: bool) -> bool:
        """Called after each batch of an evaluation. If it returns True on one rank, it does on all."""
        world, now = self._run.world, time.monotonic()
        if world.size == 1:
            return was_signalled and self._can_save()
        evaluation = f"{_topic}/{step}/{current.loader.number}/{current.epoch}"
        if evaluation != self._evaluation:
            self._evaluation, self._timeouts, self._latest_batch = evaluation, 0, now
        batch_seconds, self._latest_batch = now - self._latest_batch, now
        try:
            if self._timeouts >= _MOST_TIMEOUTS or not self._is_requested(was_signalled) or not self._can_save():
                return False
            is_agreed = self._wait_for_all(current.batches, _PATIENCE + 2 * batch_seconds)
        except DistError:  # The rank that hosts the store has finished its part of the evaluation, and exited.
            self._timeouts = _MOST_TIMEOUTS
            return False
        self._latest_batch, self._latest_poll = time.monotonic(), 0.0
        if is_agreed:
            _begin_new_topic()
        return is_agreed

    @contextmanager
    def rewound(self, current: LoaderIteration) -> Iterator[None]:
        """Make a checkpoint repeat the code after the training loop, unless that has advanced a schedule already."""
        loop, ended = self._run.loop, []
        current.random_at_start = None  # The resumed run starts its next evaluation afresh.
        if self._at_epoch_end is not None and self._at_epoch_end[0] == self._schedule():
            ended = self._ended_loaders
            rng.restore(self._at_epoch_end[1], loop.strategy.process.device)
        is_any_trained = any(loader.progress.is_trained for loader in loop.prepared.loaders)
        with self._run.positions.as_if(holds_fresh_batches=not is_any_trained, on_last_batch=ended):
            yield

    def withdraw_request(self) -> None:
        if self._request is not None:
            with suppress(DistError):
                self._store().delete_key(self._request)
            self._request = None

    def _can_save(self) -> bool:
        positions = self._run.positions
        if positions.is_mid_step or positions.holds_unused_training_batch:
            return False
        return all(torch.equal(local_tensor(now.detach()), then) for now, then in self._weights_after_step)

    def _schedule(self) -> list[Any]:
        prepared = self._run.loop.prepared
        lrs = [float(group.get("lr") or 0) for each in prepared.optimizers for group in each.param_groups]
        return [*lrs, *(getattr(each, "last_epoch", None) for each in prepared.schedulers)]

    def _store(self) -> Any:
        group = self._run.world.cpu_group
        assert group is not None
        return group.get_group_store()

    def _is_requested(self, was_signalled: bool) -> bool:
        if was_signalled:
            self._request = _topic
            self._store().set(_topic, "requested")
            return True
        if time.monotonic() - self._latest_poll < self._run.world.size / _POLLS_PER_SECOND:
            return False
        self._latest_poll = time.monotonic()
        return bool(self._store().check([_topic]))

    def _wait_for_all(self, batch: int, patience: float) -> bool:
        """Wait at this batch while no rank is further on, and those behind are catching up."""
        store, size = self._store(), self._run.world.size
        decision, furthest, moves = (f"{self._evaluation}/{key}" for key in (batch, "furthest", "moves"))
        seen = b""
        while int(seen or 0) < batch:
            seen = store.compare_set(furthest, seen, str(batch))
        moves_seen, deadline = store.add(moves, 1), time.monotonic() + patience
        is_last_to_arrive = store.add(f"{decision}/arrived", 1) == size
        while not is_last_to_arrive and not store.check([decision]) and int(store.get(furthest)) == batch:
            if (moves_now := store.add(moves, 0)) != moves_seen:
                moves_seen, deadline = moves_now, time.monotonic() + patience
            if time.monotonic() > deadline:
                self._timeouts += 1
                break
            time.sleep(max(0.01, size / _POLLS_PER_SECOND))
        # The first verdict stands, so a rank that gives up cannot miss one that has just arrived.
        return bool(store.compare_set(decision, "", "stop" if is_last_to_arrive else "go on") == b"stop")


def _begin_new_topic() -> None:
    global _topic
    _topic = f"paceline/stop/{next(_stops)}"
