"""Activation checkpointing that leaves the names of a model's weights alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import SettingError
from paceline._internal.core.forward_wrappers import Forward, ForwardWrapper, wrap_forward
from paceline._internal.strategies.recomputation import run_recomputed, run_recomputed_in_graph


class Recomputed(ForwardWrapper):
    def __init__(self, function: Forward, block: nn.Module, offloads: bool) -> None:
        super().__init__(function)
        self._block, self._offloads = block, offloads

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            return run_recomputed_in_graph(self.__wrapped__, (args, kwargs), self._offloads)
        return run_recomputed(self._block, self.__wrapped__, (args, kwargs), self._offloads)


def recompute_activations(units: Sequence[nn.Module], offloads: bool) -> None:
    """Checkpoint the outermost of FSDP's units."""
    if not units:
        raise SettingError(
            "activation_checkpointing works on the layers that FSDP wraps, and the wrap policy finds none in this "
            "model. Name their class in transformer_cls_names_to_wrap (--fsdp_transformer_layer_cls_to_wrap)."
        )
    inner = {module for unit in units for module in unit.modules() if module is not unit}
    for unit in units:
        if unit not in inner:
            wrap_forward(unit, Recomputed, unit, offloads)
