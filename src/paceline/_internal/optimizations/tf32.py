"""Multiplying fp32 matrices on tensor cores, with 10 bits of mantissa."""

from __future__ import annotations

import torch

from paceline._internal.optimizations.base import Decision, Optimization
from paceline._internal.optimizations.trial.comparison import Trials


class TF32(Optimization):
    """The switch belongs to the process, so it reaches every model in it."""

    name = "tf32"

    def obstacle(self) -> str | None:
        if self.loop.strategy.process.device.type != "cuda" or not torch.cuda.is_tf32_supported():
            return "this device has no TF32"
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "TF32 is on already"
        return None

    def apply(self) -> None:
        torch.backends.cuda.matmul.allow_tf32 = True

    def remove(self) -> None:
        torch.backends.cuda.matmul.allow_tf32 = False

    def decide(self, trials: Trials) -> Decision:
        decision = trials.compare(self, rounds_more=True)
        if decision.kept:
            decision.reason += ", but fp32 products now round to 10 bits of mantissa"
        return decision
