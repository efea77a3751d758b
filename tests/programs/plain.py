"""The oracle: what the manual says that a script computes, in one process of plain PyTorch.

It stands in for the Accelerator and shares no code with it. A turn of its loop holds the batches of all ranks, joined.
Any shuffle and any noise is as right as another, so it takes both from the run that it is compared with.
"""

import contextlib
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset


class Turn(NamedTuple):
    samples: list
    real: int
    is_last: bool
    # Under global_batch_size only.
    starts_step: bool = False
    ends_step: bool = False


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


class PlainAccelerator:
    """`orders` has, by each loader's first sample, the order in which each pass over it began."""

    process_index = 0

    def __init__(
        self,
        ranks,
        orders,
        global_batch_size=None,
        gradient_accumulation_steps=1,
        scheduler_unit=None,
        step_scheduler_with_optimizer=True,
        **without_effect,
    ):
        self.ranks, self.orders, self.global_batch_size = ranks, orders, global_batch_size
        self.batches_per_step, self.step_with_optimizer = gradient_accumulation_steps, step_scheduler_with_optimizer
        self.advances = 1 if global_batch_size or scheduler_unit == "step" else ranks
        self.weights, self.passes = [], []
        self.turns = {}  # Of each pass that is under way. The last is the one that gave a batch last.
        self._count, self._held, self._total = 0, [], 0
        self._accumulates = self._is_counted = self._has_stepped = False

    @property
    def sync_gradients(self):
        if self.global_batch_size:
            return not self.turns or self._turn.ends_step
        return self._count == 0

    @property
    def _turn(self):
        return next(reversed(self.turns.values()))

    def prepare(self, *objects):
        return [self._prepare(each) for each in objects]

    def _prepare(self, given):
        if isinstance(given, torch.nn.Module):
            self.weights += given.parameters()
        elif isinstance(given, DataLoader):
            return Loader(self, given)
        elif isinstance(given, torch.optim.Optimizer):
            given.step, given.zero_grad = self._at_step_end(given.step), self._at_step_end(given.zero_grad)
            given.consolidate_state_dict = lambda to: None
        elif self.step_with_optimizer:
            return SimpleNamespace(step=self._at_step_end(given.step, self.advances))
        return given

    def _at_step_end(self, method, times=1):
        def call(*args, **kwargs):
            for _ in range(times * self.sync_gradients):
                method(*args, **kwargs)

        return call

    @contextlib.contextmanager
    def accumulate(self, *models):
        ends_loader = self.turns and self._turn.is_last
        self._count = 0 if ends_loader else (self._count + 1) % self.batches_per_step
        self._accumulates, self._is_counted = True, False
        yield

    def no_sync(self, model):
        return contextlib.nullcontext()

    def backward(self, loss, weight=None):
        """A step's gradients appear at its last batch, when its total weight is known."""
        if not self._accumulates:
            return loss.backward()
        if self.global_batch_size and self.turns:
            weight = len(self._turn.samples)
        if not self._is_counted:
            self._is_counted = True
            if self._has_stepped or (self.global_batch_size and self.turns and self._turn.starts_step):
                self._held, self._total = [], 0
            self._total += weight or 0
        trained = [each for each in self.weights if each.requires_grad]
        self._held.append((trained, torch.autograd.grad(loss * (weight or 1), trained)))
        self._has_stepped = self.sync_gradients
        while self.sync_gradients and self._held:
            trained, gradients = self._held.pop()
            torch.autograd.backward(trained, [each / (self._total or self.batches_per_step) for each in gradients])

    def clip_grad_norm_(self, weights, limit):
        torch.nn.utils.clip_grad_norm_(weights, limit)

    def clip_grad_value_(self, weights, limit):
        torch.nn.utils.clip_grad_value_(weights, limit)

    def gather_for_metrics(self, values):
        return values[: self._turn.real]

    def register_for_checkpointing(self, *objects):
        """It never stops."""

    def resume(self):
        return 0, 0

    def saved_position(self):
        return SimpleNamespace(step=0)


class Loader:
    def __init__(self, accelerator, loader):
        self.accelerator, self.loader, self.samples = accelerator, loader, list(loader.dataset)
        self.shuffles = isinstance(loader.sampler, torch.utils.data.RandomSampler)
        self.orders = iter(accelerator.orders.get(self.samples[0], ()))

    def __iter__(self):
        begun = next(self.orders, []) if self.shuffles else []
        order = list(dict.fromkeys(begun + self.samples))
        accelerator, given = self.accelerator, []
        accelerator.passes.append((self, given))
        key = object()
        try:
            for turn in self._steps(order) if accelerator.global_batch_size else self._turns(order):
                accelerator.turns.pop(key, None)
                accelerator.turns[key] = turn
                given.append(torch.tensor(turn.samples))
                yield given[-1]
        finally:
            accelerator.turns.pop(key, None)

    def _turns(self, order):
        """Each rank gets a full batch. The last turn is dropped, or is filled from the start of the epoch."""
        ranks = self.accelerator.ranks
        size = self.loader.batch_size * ranks
        turns = [each for each in chunks(order, size) if len(each) == size or not self.loader.drop_last]
        for index, samples in enumerate(turns, 1):
            # What is left of a stream is cut into equal parts.
            multiple = ranks if ranks == 1 or isinstance(self.loader.dataset, IterableDataset) else size
            yield Turn(samples + (order * size)[: -len(samples) % multiple], len(samples), index == len(turns))

    def _steps(self, order):
        size = self.loader.batch_size
        order = order[: len(order) // size * size] if self.loader.drop_last else order
        for step in chunks(order, self.accelerator.global_batch_size):
            turns = chunks(step, size * self.accelerator.ranks)
            for index, samples in enumerate(turns, 1):
                yield Turn(samples, len(samples), samples[-1] == order[-1], index == 1, index == len(turns))
