"""Wrapping a module's `forward`, and taking a wrapper off again.

Autocast, Transformer Engine's autocast, activation checkpointing and compilation in place all go through here. They
change neither the module's class nor the names of its weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import nn

Forward = Callable[..., Any]


class ForwardWrapper:
    """Base of the wrappers. They are objects, not closures, so that a copied or unpickled model runs its own weights.

    Attributes:
        stays_outermost: Later wrappers go beneath this one.
        stays_inner: This one goes beneath all wrappers but those like it.
    """

    stays_outermost: ClassVar[bool] = False
    stays_inner: ClassVar[bool] = False

    def __init__(self, function: Forward) -> None:
        self.__wrapped__ = function

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__self__", "__func__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def wrap_forward(module: nn.Module, kind: type[ForwardWrapper], *options: Any) -> None:
    """Add `kind(forward, *options)`, in place of any earlier wrapper of that kind."""
    unwrap_forward(module, kind)
    outer = None
    for wrapper in _wrappers_of(module):
        if not wrapper.stays_outermost and (wrapper.stays_inner or not kind.stays_inner):
            break
        outer = wrapper
    if outer is None:
        set_forward(module, kind(module.forward, *options))
    else:
        outer.__wrapped__ = kind(outer.__wrapped__, *options)


def unwrap_forward(module: nn.Module, kind: type[ForwardWrapper]) -> None:
    """Remove the wrapper of this kind, if there is one, and leave the others."""
    outer = None
    for wrapper in _wrappers_of(module):
        if not isinstance(wrapper, kind):
            outer = wrapper
        elif outer is None:
            set_forward(module, wrapper.__wrapped__)
        else:
            outer.__wrapped__ = wrapper.__wrapped__


def has_forward_wrapper(module: nn.Module, kind: type[ForwardWrapper]) -> bool:
    return any(isinstance(wrapper, kind) for wrapper in _wrappers_of(module))


def innermost_forward(forward: Forward) -> Forward:
    while isinstance(forward, ForwardWrapper):
        forward = forward.__wrapped__
    return forward


def set_forward(module: nn.Module, forward: Forward) -> None:
    """Leaves no attribute behind if `forward` is the method of the module's class."""
    vars(module).pop("forward", None)
    if getattr(module, "forward", None) != forward:
        module.forward = forward


def _wrappers_of(module: nn.Module) -> Iterator[ForwardWrapper]:
    """From the outermost inwards, as far as the first function that is not one of these."""
    forward = vars(module).get("forward")
    while isinstance(forward, ForwardWrapper):
        yield forward
        forward = forward.__wrapped__
