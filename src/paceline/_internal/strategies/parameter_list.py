"""Noticing, at every step and cheaply, that a model has gained, lost, frozen or unfrozen parameters."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from torch import Tensor, nn

from paceline._internal.core.torch_private.module import parameter_table, submodule_table

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class ParameterList:
    """`named_parameters()` takes ten times as long as comparing the modules' tables with what they held.

    Attributes:
        named: The model's parameters, as of the latest `refresh`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._read(model)

    def refresh(self, model: nn.Module) -> bool:
        """Returns whether any module or parameter has come, gone or been replaced."""
        entries = self._current_entries()
        if len(entries) == len(self._entries) and all(map(operator.is_, entries, self._entries)):
            return False
        # `functional_call` puts tensors in the parameters' places for a moment. Their gradients flow back to those.
        if any(isinstance(each, Tensor) and not isinstance(each, nn.Parameter) for each in entries):
            return False
        self._read(model)
        return True

    def trainable(self) -> list[nn.Parameter]:
        return list(filter(_REQUIRES_GRAD, self.named.values()))

    def _read(self, model: nn.Module) -> None:
        self._tables = [table for each in model.modules() for table in (parameter_table(each), submodule_table(each))]
        self._entries = self._current_entries()
        self.named = dict(model.named_parameters())

    def _current_entries(self) -> list[Any]:
        return list(itertools.chain.from_iterable(table.values() for table in self._tables))
