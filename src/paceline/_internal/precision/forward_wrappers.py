"""Wrapping a model's `forward` beneath its autocast, which stays outermost so that it can be removed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from paceline._internal.precision.autocast import AutocastForward

Forward = Callable[..., Any]


class InnerForward:
    """Base of the wrappers. They are objects, not closures, so that a copied model runs its own weights."""

    def __init__(self, function: Forward) -> None:
        self.__wrapped__ = function

    __getattr__ = AutocastForward.__getattr__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def wrap_forward(model: nn.Module, wrap: Callable[[Forward], InnerForward]) -> None:
    outer = model.forward
    if isinstance(outer, AutocastForward):
        outer.__wrapped__ = wrap(outer.__wrapped__)
    else:
        model.forward = wrap(outer)


def wrappers_of(model: nn.Module) -> Iterator[AutocastForward | InnerForward]:
    """From the outermost inwards."""
    forward = vars(model).get("forward")
    while isinstance(forward, (AutocastForward, InnerForward)):
        yield forward
        forward = forward.__wrapped__


def unwrap_forward(model: nn.Module, kind: type[InnerForward]) -> None:
    outer = None
    for wrapper in list(wrappers_of(model)):
        if not isinstance(wrapper, kind):
            outer = wrapper
        elif outer is None:
            model.forward = wrapper.__wrapped__
        else:
            outer.__wrapped__ = wrapper.__wrapped__
