"""The callback that gives a Trainer a `WeightAverage`. `weight_average.py` has the patches that it relies on."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.trainer_callback import TrainerCallback

from paceline._internal.core.errors import UnsupportedError, UsageError
from paceline._internal.loop.callbacks.weight_average import WeightAverage


class WeightAverageCallback(TrainerCallback):  # type: ignore[misc]
    """Gives a Trainer a `WeightAverage`. Trainer evaluates the average, and the model holds it when `train` returns.

    Args:
        decay: A number from 0 to 1, such as 0.999.
        device: `"cpu"` keeps the average in host memory.
        buffers: Whether to average floating-point buffers too, such as BatchNorm's statistics.

    Attributes:
        average: The `WeightAverage` of the latest `train`.
    """

    def __init__(self, decay: float, *, device: str | torch.device | None = None, buffers: bool = False) -> None:
        self._build = partial(WeightAverage, decay=decay, device=device, buffers=buffers)
        self._build(nn.Identity())  # A bad argument shows now.
        self.average: WeightAverage | None = None
        self._trainer: Any = None
        self._is_loaded = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Start the average, unless a checkpoint has.

        Args:
            args: The training arguments.
            state: Trainer's state.
            control: Trainer's flags.
            **kwargs: The objects that Trainer passes to every callback.
        """
        if self._trainer is None:
            raise UsageError(
                "WeightAverageCallback needs Trainer.train to run on Paceline. Start the script with `paceline "
                "launch`, or call paceline.install() before any other import."
            )
        if hasattr(getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer), "eval"):
            raise UnsupportedError("A schedule-free optimizer averages by itself. Remove WeightAverageCallback.")
        if not self._is_loaded:
            self._start()
        self._is_loaded = False

    def _start(self) -> None:
        self._stop()
        self.average = self._build(self._trainer.model)
        self._trainer.accelerator.add_callback(self.average)

    def _stop(self) -> None:
        if self.average is not None:
            self._trainer.accelerator._loop.callbacks.remove(self.average)
