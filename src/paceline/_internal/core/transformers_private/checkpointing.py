"""Activation checkpointing that a layer of transformers 5 does inside its own `forward`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any


def checkpoints_itself(layer: Any) -> bool:
    """Older versions checkpoint the layer from outside."""
    is_on = getattr(layer, "gradient_checkpointing", False) and layer.training
    return bool(is_on) and type(layer).forward.__code__.co_name == "forward_with_checkpointing"


@contextlib.contextmanager
def around_checkpointed_part(layer: Any, around: Callable[..., Any]) -> Iterator[None]:
    """A forward pass in this block checkpoints `around(part, *args, **kwargs)` in place of the part itself."""
    checkpoint = layer._gradient_checkpointing_func

    def with_other_part(part: functools.partial[Any], *args: Any) -> Any:
        return checkpoint(functools.partial(around, MethodType(part.func, layer), **part.keywords), *args)

    vars(layer)["_gradient_checkpointing_func"] = with_other_part
    try:
        yield
    finally:
        vars(layer)["_gradient_checkpointing_func"] = checkpoint
