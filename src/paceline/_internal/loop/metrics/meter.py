"""Timing one rank's steps. It is always on, so an event only notes a moment, and finished steps are added up later.

A step lasts from the end of the one before to its own end, less any pause for an evaluation, a save or a new epoch.
All ranks leave a backward pass together, so the time outside it shows which of them the others wait for.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from paceline._internal.core.callback import BatchEvent, StepEvent
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.core.torch_private.fsdp import wrap_gathering
from paceline._internal.core.torch_private.untraced import untraced
from paceline._internal.data.iteration import LoaderIteration, active_iterations
from paceline._internal.data.origin import Origin
from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.loop.metrics.batches import count_tokens, shapes_of
from paceline._internal.loop.metrics.clocks import DeviceClock, Interval, Stamp, clock_for
from paceline._internal.loop.metrics.flops import NO_TERMS, FlopCounter, Terms, terms_of

# A longer list belongs to a loop that takes no steps. On a GPU each entry holds events.
_MOST_INTERVALS = 20_000
_MOST_ITERATIONS = 256  # Each keeps its loader and its random states alive.
_RECENT_STEPS = 100
_STEPS_ADDED_TOGETHER = 16  # Which is several times as fast as one by one, after a model has emptied the caches.


@dataclass
class Totals:
    """Sums over the steps that were timed. `shared` is the time in backward passes and in collectives."""

    steps: int = 0
    seconds: float = 0.0
    data: float = 0.0
    shared: float = 0.0
    fetches: int = 0
    samples: int = 0
    tokens: int | None = None
    terms: Terms | None = None
    steps_with_terms: int = 0
    loss: float = 0.0
    losses: int = 0


class _Batches:
    """What one iteration has given in one step. Only its end can show that it was an evaluation."""

    __slots__ = ("began", "earlier_pauses", "fetches", "has_tokens", "on_device", "samples", "terms", "tokens")

    def __init__(self, began: Stamp, earlier_pauses: int) -> None:
        self.began, self.earlier_pauses = began, earlier_pauses
        self.fetches: list[Interval] = []
        self.on_device: list[torch.Tensor] = []
        self.samples = self.tokens = 0
        self.has_tokens, self.terms = False, NO_TERMS


class _Step:
    __slots__ = ("batches", "end", "fetches", "has_backward", "is_timed", "losses", "pauses", "shared", "start")

    def __init__(self, start: Stamp) -> None:
        self.start = start
        self.end: Stamp = None
        self.is_timed, self.has_backward, self.fetches = True, False, 0
        self.batches: dict[LoaderIteration, _Batches] = {}
        self.pauses: list[Interval] = []
        self.shared: list[Interval] = []
        self.losses: list[torch.Tensor] = []


class StepMeter(InternalCallback):
    """Keeps totals for each reader, so that the script's calls and the reports do not shorten each other's spans.

    Attributes:
        recent: The whole, data and shared seconds of the latest steps.
        flops: Set once somebody wants the MFU.
        sees_gathers: The waits for FSDP's weights are told from the forward pass.
    """

    def __init__(self, loop: StepCoordinator, device: torch.device) -> None:
        self._loop, self._device = loop, device
        self._clock = clock_for(device)
        self._reads_values = device.type == "cpu" or isinstance(self._clock, DeviceClock)  # Elsewhere it takes a wait.
        self._totals: dict[str, Totals] = {"script": Totals()}
        self.recent: deque[tuple[float, float, float]] = deque(maxlen=_RECENT_STEPS)
        self.flops: FlopCounter | None = None
        self.sees_gathers = self._adds_losses = False
        self._step = _Step(None)
        self._queued: deque[tuple[_Step, list[_Batches]]] = deque()
        self._pause: tuple[Stamp, Stamp | None] | None = None  # Its start, and the moment until which it surely lasted.
        self._fetch_began: Stamp = None
        self._backward_began: Stamp = None
        self._thread, self._models, self._has_stepped = threading.get_ident(), 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has measured nothing. Its loop is not whole yet when it is made, so it gets the device apart."""
        return _copy_of_meter, (self._device, list(self._totals)), {"_loop": self._loop}

    def take(self, reader: str) -> Totals:
        """The steps that the device has finished since this reader's last call."""
        self._add_finished()
        totals, self._totals[reader] = self._totals.get(reader, Totals()), Totals()
        return totals

    def pause(self) -> None:
        """What follows, up to the next request for a training batch, is no part of a step."""
        self._begin_pause(None)

    def note_loss(self, loss: torch.Tensor, is_part: bool = False) -> None:
        """With `is_part`, the step's loss is the sum of those that it is given, and not their mean."""
        self._adds_losses = is_part
        if self._reads_values and loss.numel() == 1 and len(self._step.losses) < _MOST_INTERVALS:
            self._step.losses.append(local_tensor(loss.detach()).reshape(()).to(torch.float32, copy=True))

    def time_collective(self, collective: Callable[[], Any]) -> Any:
        """Run one of the script's. Those of an evaluation or a backward pass are part of another interval."""
        current = active_iterations.latest_of(self._loop)
        is_training = current is None or current.is_trained_on or current.loader.progress.is_trained
        if not (is_training and self._has_stepped) or self._pause is not None or self._backward_began is not None:
            return collective()
        began, result = self._clock.now(), collective()
        self._note_shared(began)
        return result

    @untraced
    def before_iteration(self, loader: Any, origin: Origin) -> None:
        if self.flops is not None:
            self.flops.cancel()  # Workers that are forked now would inherit the watch.
        self._begin_fetch()

    @untraced
    def between_batches(self, current: LoaderIteration) -> None:
        if self.flops is not None:
            self.flops.set_paused(True)
        self._begin_fetch()

    @untraced
    def on_batch_start(self, batch: BatchEvent) -> None:
        began, self._fetch_began, step = self._fetch_began, None, self._step
        if began is None or (current := active_iterations.latest_of(self._loop)) is None:
            return
        now, is_first = self._clock.now(), not step.batches
        if self._pause is not None:  # A callback has saved since the request.
            self._end_pause(began := now)
        step.fetches += 1
        if step.fetches > _MOST_INTERVALS or len(step.batches) > _MOST_ITERATIONS:
            step.is_timed = False
            return
        batches = step.batches.get(current) or step.batches.setdefault(current, _Batches(began, len(step.pauses)))
        is_waited_for = threading.get_ident() == self._thread
        batches.fetches.append((began if is_waited_for else now, now))
        samples = 0 if batch.is_padding else batch.samples
        batches.samples += samples
        if (tokens := count_tokens(batch.batch, batch.size, samples, self._reads_values)) is not None:
            batches.has_tokens = True
            if isinstance(tokens, int):
                batches.tokens += tokens
            else:
                batches.on_device.append(tokens)
        if self.flops is not None:
            batches.terms = batches.terms + terms_of(shapes := shapes_of(batch.batch))
            self.flops.set_paused(False)
            # By the second step, whatever is compiled has shown itself.
            is_training = current.is_trained_on or current.loader.progress.is_trained
            if is_first and is_training and self._has_stepped and is_waited_for and not step.has_backward:
                self.flops.begin_step(shapes)

    @untraced
    def after_iteration(self, current: LoaderIteration) -> None:
        step, self._fetch_began = self._step, None
        if not self._loop.prepared.optimizers or threading.get_ident() != self._thread:
            return
        now, batches = self._clock.now(), step.batches.get(current)
        is_single = current.batches == 1 and not current.is_exhausted  # As in `next(iter(loader))`.
        if batches is not None and not current.is_trained_on and not is_single:
            del step.batches[current], step.pauses[batches.earlier_pauses :]
            self._pause = batches.began, now
        self._begin_pause(now)

    def before_save(self, place: str, may_wait: bool) -> None:
        self._begin_pause(None)

    @untraced
    def on_before_backward(self, loss: torch.Tensor) -> None:
        if self._pause is not None:
            self._end_pause(self._pause[1])
        self._step.has_backward, self._backward_began = True, self._clock.now()

    @untraced
    def after_backward(self) -> None:
        began, self._backward_began = self._backward_began, None
        self._note_shared(began)

    def before_optimizer_step(self) -> None:
        if self.flops is not None:
            self.flops.set_paused(True)  # Some optimizers multiply matrices too, which is no work of the model's.

    def after_optimizer_step(self) -> None:
        if self.flops is not None:
            self.flops.set_paused(False)

    @untraced
    def on_step_end(self, step: StepEvent) -> None:
        if self._pause is not None:
            self._end_pause(self._pause[1])
        done = self._step
        used = list(done.batches.values())
        if len(used) > 1:  # Beside a loop's own batches, a single one was only a peek.
            looping = [batches for each, batches in list(done.batches.items()) if each.is_trained_on]
            if looping:
                done.pauses += [fetch for each in used if each not in looping for fetch in each.fetches]
                used = looping
        done.batches = {}
        for batches in used:
            if batches.on_device:
                batches.on_device = [_download(batches.on_device)]
        if done.losses:
            done.losses = [_download(done.losses)] if self._clock.now() is not None else []
        if self.flops is not None:
            self.flops.end_step(sum((each.terms for each in used), NO_TERMS))
        done.end = self._clock.now()
        self._step, self._thread, self._has_stepped = _Step(done.end), threading.get_ident(), True
        if done.end is not None:
            self._queued.append((done, used))
            if len(self._queued) >= _STEPS_ADDED_TOGETHER:
                self._add_finished()
        if self._models != len(self._loop.prepared.models):
            self._watch_gathers()

    def on_teardown(self) -> None:
        self.pause()

    def after_reset(self) -> None:
        self._step, self._pause, self._models, self._has_stepped = _Step(None), None, 0, False
        self._add_finished()
        self.recent.clear()
        if self.flops is not None:
            self.flops.cancel()
            self.flops.forget()

    def _begin_fetch(self) -> None:
        if not self._loop.prepared.optimizers:
            return
        if not torch.is_grad_enabled():
            self._fetch_began = None
            self._begin_pause(None)
            return
        now = self._fetch_began = self._clock.now()
        step = self._step
        if step.start is None and not step.has_backward:
            step.start, self._pause = now, None
            self._watch_gathers()
        elif self._pause is not None:
            self._end_pause(now)

    def _begin_pause(self, until: Stamp | None) -> None:
        if self.flops is not None:
            self.flops.cancel()
        self._pause = self._pause[0] if self._pause else until or self._clock.now(), until

    def _end_pause(self, end: Stamp | None) -> None:
        """Without a known end, the step cannot be told from the pause."""
        assert self._pause is not None
        if end is None or len(self._step.pauses) >= _MOST_INTERVALS:
            self._step.is_timed = False
        else:
            self._step.pauses.append((self._pause[0], end))
        self._pause = None

    def _note_shared(self, began: Stamp) -> None:
        if began is None or len(self._step.shared) >= _MOST_INTERVALS:
            self._step.is_timed = False
        else:
            self._step.shared.append((began, self._clock.now()))

    def _watch_gathers(self) -> None:
        meter, models = weakref.ref(self), self._loop.prepared.models

        def timed(gather: Callable[[], Any]) -> Any:
            own = None if torch.compiler.is_compiling() or not torch.is_grad_enabled() else meter()
            if own is None or own._backward_began is not None:
                return gather()
            began, result = own._clock.now(), gather()
            own._note_shared(began)
            return result

        self._models, self.sees_gathers = len(models), wrap_gathering(models, timed)

    def _add_finished(self) -> None:
        clock = self._clock
        while self._queued and clock.has_reached(self._queued[0][0].end):
            step, used = self._queued.popleft()
            seconds = data = shared = math.nan
            if step.is_timed and step.start is not None:
                seconds = clock.seconds(((step.start, step.end),)) - clock.seconds(step.pauses)
                data, shared = 0.0, clock.seconds(step.shared)
                for batches in used:
                    data += clock.seconds(batches.fetches)
            is_timed = math.isfinite(seconds + data + shared)
            if is_timed:
                self.recent.append((seconds, data, shared))
            for totals in self._totals.values():
                if step.losses:
                    totals.loss += step.losses[0].sum().item()
                    totals.losses += 1 if self._adds_losses else len(step.losses[0])
                if is_timed:
                    totals.steps += 1
                    totals.seconds += seconds
                    totals.data += data
                    totals.shared += shared
                    _add_batches(totals, used)


def _copy_of_meter(device: torch.device, readers: list[str]) -> StepMeter:
    meter = StepMeter(cast(StepCoordinator, None), device)
    for reader in readers:
        meter.take(reader)
    return meter


def _add_batches(totals: Totals, used: list[_Batches]) -> None:
    has_terms = False
    for batches in used:
        totals.fetches += len(batches.fetches)
        totals.samples += batches.samples
        if batches.has_tokens:
            totals.tokens = (totals.tokens or 0) + batches.tokens + sum(int(each.sum()) for each in batches.on_device)
        if batches.terms is not NO_TERMS:
            totals.terms, has_terms = batches.terms + (0 if totals.terms is None else totals.terms), True
    totals.steps_with_terms += has_terms


def _download(scalars: list[torch.Tensor]) -> torch.Tensor:
    """The values are there once the device has reached the next stamp."""
    device = scalars[0].device
    stacked = torch.stack([each.to(device) for each in scalars])
    return stacked.to("cpu", non_blocking=True, copy=True)
