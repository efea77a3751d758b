"""Storing weights in a small dtype, and computing in a larger one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from paceline._internal.bigmodel.hooks.base import Arguments, ModelHook, add_hook_to_module, hooks_of
from paceline._internal.bigmodel.tensors import children, join, slots

SUPPORTED_PYTORCH_LAYERS_FOR_UPCASTING = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.MultiheadAttention,
)


class LayerwiseCastingHook(ModelHook):
    """Keeps a module in `storage_dtype`, and in `compute_dtype` during its forward.

    Args:
        storage_dtype: The dtype in which the weights are kept between calls.
        compute_dtype: The dtype that they have during the forward.
        non_blocking: Passed on to torch's `to`.
    """

    _is_stateful = False

    def __init__(self, storage_dtype: torch.dtype, compute_dtype: torch.dtype, non_blocking: bool) -> None:
        self.storage_dtype = storage_dtype
        self.compute_dtype = compute_dtype
        self.non_blocking = non_blocking

    def init_hook(self, module: nn.Module) -> nn.Module:
        return module.to(dtype=self.storage_dtype, non_blocking=self.non_blocking)

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Arguments:
        module.to(dtype=self.compute_dtype, non_blocking=self.non_blocking)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        module.to(dtype=self.storage_dtype, non_blocking=self.non_blocking)
        return output


def attach_layerwise_casting_hooks(
    module: nn.Module,
    storage_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    skip_modules_pattern: str | Sequence[str] | None = None,
    skip_modules_classes: Sequence[type[nn.Module]] | None = None,
    non_blocking: bool = False,
) -> None:
    """Store linear and convolution layers in `storage_dtype`, and run them in `compute_dtype`.

    A layer whose weight is tied to one that is not cast, such as an embedding, is left alone too.

    Args:
        module: The module.
        storage_dtype: The dtype in which the weights are kept between calls.
        compute_dtype: The dtype that they have during the forward.
        skip_modules_pattern: Regular expressions. Modules in whose names one is found are left alone.
        skip_modules_classes: Instances of these are left alone.
        non_blocking: Passed on to torch's `to`.
    """
    patterns = [skip_modules_pattern] if isinstance(skip_modules_pattern, str) else skip_modules_pattern or ()
    chosen: dict[nn.Module, None] = {}

    def choose(each: nn.Module, name: str) -> None:
        if isinstance(each, tuple(skip_modules_classes or ())) or any(re.search(text, name) for text in patterns):
            return
        if isinstance(each, SUPPORTED_PYTORCH_LAYERS_FOR_UPCASTING):
            chosen[each] = None
        else:
            for key, child in children(each):
                choose(child, join(name, key))

    choose(module, "")
    inside = {part for layer in chosen for part in layer.modules()}
    uncast = {id(slot.tensor) for slot in slots(module) if slot.owner not in inside}
    for layer in chosen:
        is_cast = any(isinstance(hook, LayerwiseCastingHook) for hook in hooks_of(layer))
        if not any(id(slot.tensor) in uncast for slot in slots(layer)):
            hook = LayerwiseCastingHook(storage_dtype, compute_dtype, non_blocking)
            add_hook_to_module(layer, hook, append=not is_cast)
