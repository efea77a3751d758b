"""Scaling each loss so that a step's gradient is the weighted mean over all its batches, on all ranks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch.utils.weak import TensorWeakRef

from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.torch_private.dtensor import local_tensor
from paceline._internal.core.torch_private.optimizer import version_of
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.strategies.base import Strategy

Weight = float | torch.Tensor


class Contribution(NamedTuple):
    """One call of `backward`.

    Attributes:
        window: Identifies the models that accumulate together.
        batch: Identifies the batch, which may have several calls.
        fraction: Its part of the step's gradient, if no weight is given.
        ends_step: No further batch follows before the optimizer steps.
        batches: How many batches a full step has, over all ranks.
        parameters: Gives the tensors whose gradients the window holds.
    """

    window: Any
    batch: Any
    weight: Weight | None
    fraction: float
    is_padding: bool
    ends_step: bool
    batches: int
    parameters: Callable[[], list[torch.Tensor]]


@dataclass
class _Window:
    """A step's batches so far, on this rank. They are scaled by weight / reference until the total is known."""

    is_weighted: bool
    batch: Any = None
    batches: int = 0
    given: Weight | None = None
    weight: Any = None
    total: Any = 0.0
    reference: Any = None
    correction: Any = None
    # Copies of the gradients that were there before the step began, which no correction must change.
    carried: dict[torch.Tensor, torch.Tensor] | None = None


class LossWeighting:
    """Never reads a weight that is on the device, so it adds no wait.

    Attributes:
        rounds_alike: Scale each batch the same on any number of ranks, at the price of one pass over the
            gradients. In 16 bits, the scale decides what is rounded away and what overflows.
        reference: A power of two near the last step's total weight. It keeps gradients in fp16's range, and being a
            power of two it changes no other rounding.
    """

    # The gradients that `zero_grad` has met since the latest backward, each with its count of changes before that.
    _zeroed: tuple[tuple[TensorWeakRef, int], ...] = ()

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.rounds_alike = False
        self.reference: torch.Tensor | None = None
        self._device = strategy.process.device
        self._dtype = torch.float32 if self._device.type in ("mps", "xla") else torch.float64
        self._windows: dict[Any, _Window] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_zeroed": ()}

    def reset(self) -> None:
        self._windows.clear()

    def note_zero_grad(self, optimizer: AcceleratedOptimizer) -> None:
        if self.rounds_alike or self.reference is not None:
            gradients = (each.grad for each in optimizer.parameters() if each.grad is not None)
            self._zeroed += tuple((TensorWeakRef(each), version_of(each)) for each in gradients)

    def factors(self, call: Contribution) -> tuple[Weight, torch.Tensor | None]:
        """One for the loss, and perhaps one for the window's gradients after the backward pass."""
        window = self._windows.get(call.window)
        is_repeat = window is not None and window.batch == call.batch
        if window is None or (window.correction is not None and not is_repeat):
            window = self._windows[call.window] = _Window(call.weight is not None)
        if window.is_weighted != (call.weight is not None):
            raise UsageError("Some backward calls of this step have weight=, and some do not. Give it to all or none.")
        ranks = self._strategy.data_group.size
        may_correct = (ranks > 1 and self.rounds_alike) or (
            window.is_weighted and (self.rounds_alike or not call.ends_step)
        )
        if window.carried or (may_correct and not window.batches):
            self._follow_carried_gradients(window, call)
        self._zeroed = ()
        if is_repeat:
            _check_same_weight(window.given, call.weight)
        else:
            self._add_batch(window, call, ranks)
        scale = window.weight if window.reference is None else window.weight / window.reference
        held_elsewhere = not self._strategy.keeps_gradients_local and window.batches > 1
        if not (self.rounds_alike or (window.is_weighted and held_elsewhere)):
            if not window.is_weighted:
                return scale * ranks, None
            if window.correction is None:
                return scale, None
            if window.batches > 1 and not is_repeat:
                _offset_scaling(window, window.correction)
                self._strategy.scale_gradients(call.parameters(), window.correction)
            return scale * window.correction, None
        if window.correction is None or (ranks == 1 and not window.is_weighted):
            return scale, None
        correction = self._tensor(window.correction)
        if is_repeat:
            _offset_scaling(window, 1 / correction)
            self._strategy.scale_gradients(call.parameters(), 1 / correction)
        _offset_scaling(window, correction)
        return scale, correction

    def _follow_carried_gradients(self, window: _Window, call: Contribution) -> None:
        """An optimizer that steps less often than another, for one, keeps its gradients from step to step."""
        is_first = window.carried is None
        holders = [each for each in window.carried or call.parameters() if each.grad is not None]
        # A script may have assigned another gradient after `zero_grad`, or added to the zeros.
        met = ((reference(), version) for reference, version in (self._zeroed if holders else ()))
        zeros = {each for each, version in met if each is not None and version_of(each) <= version + 1}
        earlier = window.carried or {}
        window.carried = {
            each: cast(torch.Tensor, each.grad).detach().clone() if is_first else earlier[each]
            for each in holders
            if each.grad not in zeros
        }

    def _add_batch(self, window: _Window, call: Contribution, ranks: int) -> None:
        window.batch, window.given = call.batch, call.weight
        window.batches += 1
        if call.weight is None:
            window.weight = 0.0 if call.is_padding else call.fraction
            window.correction = ranks if call.ends_step else None
            return
        group = self._strategy.data_group
        weight = self._tensor(_checked(call.weight))
        if self.reference is None:
            self.reference = _power_of_two_near(group.broadcast(weight * call.batches))
        window.reference = self.reference if window.reference is None else window.reference
        window.weight = weight * 0 if call.is_padding else weight
        window.total = window.total + window.weight
        if call.ends_step:
            total = group.all_reduce(window.total)
            # The strategy divides by the number of ranks. With no weight at all, the gradients are zero already.
            window.correction = torch.where(total > 0, window.reference * ranks / total, 1.0)
            self.reference = torch.where(total > 0, _power_of_two_near(total), self.reference)

    def _tensor(self, value: Weight) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.detach().reshape(()).to(self._device, self._dtype)
        return torch.full((), value, dtype=self._dtype, device=self._device)


def _offset_scaling(window: _Window, factor: torch.Tensor) -> None:
    """The gradients are about to be multiplied by `factor`. Add what leaves their carried part as it is."""
    for parameter, carried in (window.carried or {}).items():
        excess = local_tensor(carried) * (1 / factor - 1).to(carried.device)
        local_tensor(cast(torch.Tensor, parameter.grad).detach()).add_(excess)


def known_value(weight: Weight | None) -> float | None:
    """The weight, if reading it costs no wait."""
    if weight is None or (isinstance(weight, torch.Tensor) and not (weight.is_cpu and weight.numel() == 1)):
        return None
    return float(weight.detach() if isinstance(weight, torch.Tensor) else weight)


def _checked(weight: Weight) -> Weight:
    if isinstance(weight, torch.Tensor) and weight.numel() != 1:
        raise SettingError(f"weight has shape {tuple(weight.shape)}, but it must be one number. Pass weight.sum().")
    value = known_value(weight)
    if value is not None and not (math.isfinite(value) and value >= 0):
        raise SettingError(f"weight is {value}, but it must be a finite number of at least 0, such as a token count.")
    return weight if value is None else value


def _check_same_weight(first: Weight | None, second: Weight | None) -> None:
    if first is not second and bool(first != second):
        raise UsageError(
            f"Two backward calls for one batch have different weights ({first} and {second}). "
            "Add the losses into one, or give each model an accumulate block of its own."
        )


def _power_of_two_near(value: torch.Tensor) -> torch.Tensor:
    return torch.where(value > 0, torch.exp2(torch.log2(value).round()), 1.0)
