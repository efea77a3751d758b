"""Activation checkpointing that leaves the names of a model's weights alone."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline._internal.core.errors import SettingError
from paceline._internal.core.forward_wrappers import Forward, ForwardWrapper, wrap_forward


class _Recomputed(ForwardWrapper):
    def __init__(self, function: Forward, offloads: bool) -> None:
        super().__init__(function)
        self._offloads = offloads

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caches = [each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")]
        # Running a layer again would add its keys to transformers' cache again. An empty cache can be left out.
        if not torch.is_grad_enabled() or any(cache.get_seq_length() for cache in caches):
            return self.__wrapped__(*args, **kwargs)
        args = tuple(None if hasattr(each, "get_seq_length") else each for each in args)
        kwargs = {name: None if hasattr(each, "get_seq_length") else each for name, each in kwargs.items()}
        pins = torch.accelerator.is_available()
        with torch.autograd.graph.save_on_cpu(pin_memory=pins) if self._offloads else nullcontext():
            return checkpoint(lambda *inputs: self.__wrapped__(*inputs, **kwargs), *args, use_reentrant=False)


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
            wrap_forward(unit, _Recomputed, offloads)
