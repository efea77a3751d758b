"""Running a model's forward pass under autocast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline._internal.core.nested import recursively_apply

_HALVES = (torch.float16, torch.bfloat16)


def convert_to_fp32(tensor: Any) -> Any:
    """Widen every 16-bit float tensor."""
    return recursively_apply(
        torch.Tensor.float, tensor, test_type=lambda leaf: isinstance(leaf, torch.Tensor) and leaf.dtype in _HALVES
    )


class AutocastForward:
    """Calls a function, under autocast if it has arguments for that, and widens the outputs.

    It is an object rather than a closure, so that a copied or unpickled model runs its own weights.
    """

    def __init__(self, function: Callable[..., Any], autocast: dict[str, Any] | None = None) -> None:
        self.__wrapped__ = function
        self.autocast = autocast

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__self__", "__func__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.autocast is None:
            return convert_to_fp32(self.__wrapped__(*args, **kwargs))
        with torch.autocast(**self.autocast):
            outputs = self.__wrapped__(*args, **kwargs)
        return convert_to_fp32(outputs)


def convert_outputs_to_fp32(model_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its 16-bit float outputs are widened."""
    return AutocastForward(model_forward)


def add_autocast(model: nn.Module, arguments: dict[str, Any]) -> None:
    remove_autocast(model)
    model.forward = AutocastForward(model.forward, arguments)


def remove_autocast(model: nn.Module) -> None:
    forward = vars(model).get("forward")
    if isinstance(forward, AutocastForward):
        del model.forward
        if model.forward != forward.__wrapped__:
            model.forward = forward.__wrapped__
