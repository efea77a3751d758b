"""Keeping DDP's bucket views away from code that holds on to gradients."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

_TRIAL_STEPS = 2


class GradientCopies:
    """The next backward pass overwrites a bucket view, also one that the script has kept.

    So for the first steps the script gets copies. If it keeps one, it gets copies for good.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._is_kept = False
        self._lent: list[tuple[torch.Tensor, weakref.ref[torch.UntypedStorage]]] = []

    @property
    def is_active(self) -> bool:
        return self._is_kept or self._steps <= _TRIAL_STEPS

    def before_backward(self) -> None:
        for parameter, reference in self._lent:
            storage, gradient = reference(), parameter.grad
            if storage is not None and (gradient is None or gradient.untyped_storage() is not storage):
                self._is_kept = True
        self._lent.clear()

    def after_backward(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad = parameter.grad.clone()
                self._lent.append((parameter, weakref.ref(parameter.grad.untyped_storage())))

    def note_step(self) -> None:
        self._steps += 1
