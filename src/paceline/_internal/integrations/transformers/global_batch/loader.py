"""The training loader as Trainer sees it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.settings import conflict
from paceline._internal.data.iteration import active_iterations
from paceline._internal.data.loader import PreparedLoader
from paceline._internal.data.samplers import sampler_chain
from paceline._internal.integrations.transformers.global_batch import arguments, refusals


def training_loader(trainer: Any, build: Callable[[], Any]) -> Any:
    """Call a `get_train_dataloader`, which may call that of its base class."""
    accelerator = trainer.accelerator
    if accelerator.builds_training_loader:
        return build()
    setting = accelerator.setting
    arguments.take_over(trainer.args, setting)
    arguments.fit_batch_size(trainer, setting.value)
    accelerator.builds_training_loader = True
    try:
        loader = build()
    finally:
        accelerator.builds_training_loader = False
    if isinstance(loader, StepLoader):  # A subclass has kept it from an earlier call.
        loader = loader.prepared
    if reason := refusals.of_loader(loader):
        raise UnsupportedError(refusals.message(trainer, setting, reason))
    size = loader.batch_source.sharder.batch_size
    if size and setting.value % size:
        raise conflict(f"per_device_train_batch_size={size}", setting, "Use a batch size that divides it.")
    if loader.training_error is not None:
        reason = "its training loader was prepared ahead of time. Prepare it inside get_train_dataloader"
        raise UnsupportedError(refusals.message(trainer, setting, reason))
    for sampler in sampler_chain(loader):
        if type(sampler) is LengthGroupedSampler and sampler.batch_size == size:
            sampler.batch_size = setting.value  # Trainer groups by the samples of a step.
    return StepLoader.of(accelerator.prepare(loader))


@dataclass
class _Epochs:
    """Trainer resumes a stream in epoch 0, however many times it has ended. Those epochs are `hidden` from it."""

    current: int = 0
    hidden: int = 0
    owes_end: bool = False


class StepLoader(PreparedLoader):
    """Gives the batches of `prepared`. Its length, and what it skips, are counted in optimizer steps."""

    prepared: PreparedLoader
    _epochs: _Epochs
    _skipped_steps = 0

    @classmethod
    def of(cls, prepared: PreparedLoader) -> StepLoader:
        loader = cls.__new__(cls)
        vars(loader).update(vars(prepared), prepared=prepared, _epochs=_Epochs())
        return loader

    def __len__(self) -> int:
        return max(0, self.prepared.count_steps() - self._skipped_steps)

    def set_epoch(self, epoch: int) -> None:
        self._epochs.current = epoch
        self.prepared.set_epoch(epoch + self._epochs.hidden)

    def leave_epoch_end_to_trainer(self, is_owed: bool) -> None:
        """If a stream ends with the last skipped step, Trainer may still have to evaluate and save for that epoch."""
        self._epochs.owes_end = is_owed

    def skipping(self, batches: int) -> StepLoader:
        clone = StepLoader.__new__(StepLoader)
        vars(clone).update(vars(self), _skipped_steps=batches)
        return clone

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._resumed() if self._skipped_steps else iter(self.prepared)

    def _resumed(self) -> Iterator[Any]:
        sharder, steps = self.batch_source.sharder, self._skipped_steps
        if sharder.batches_per_step is not None:
            batches = iter(self.prepared.skipping(steps * math.ceil(sharder.batches_per_step / sharder.num_processes)))
            first = list(itertools.islice(batches, 1))
            if first or has_length(self):
                yield from itertools.chain(first, batches)
                return
        # Steps vary in their number of batches, or reach into a later epoch of a stream. Only reading can tell.
        while True:
            self.set_epoch(self._epochs.current)
            steps_before, has_arrived = steps, False
            for batch in self.prepared:
                if steps:
                    current = active_iterations.over(self.prepared)
                    assert current is not None and current.info.step is not None
                    steps -= current.info.step.is_ending
                else:
                    has_arrived = True
                    yield batch
            if has_arrived or steps == steps_before or has_length(self) or (not steps and self._epochs.owes_end):
                return
            self._epochs.hidden += 1
