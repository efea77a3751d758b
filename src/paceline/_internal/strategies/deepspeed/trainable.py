"""Refusing changes of what is trainable, which an engine would not follow."""

from __future__ import annotations

from typing import Any

from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.strategies.parameter_list import ParameterList


class FixedParameters:
    """An engine flattens the weights that are trainable when it is built.

    It goes on updating one that is frozen later, by momentum and weight decay, and never sees any other.

    Args:
        optimized: The parameters that the script's optimizer had, trainable or not.
    """

    def __init__(self, engine: Any, optimized: set[Any]) -> None:
        self._list = ParameterList(engine.module)
        self._known = set(self._list.named.values())
        # Without ZeRO or 16-bit weights, the engine uses the optimizer as it is.
        self._fixed = set() if engine.optimizer is engine.basic_optimizer else optimized
        self._flags = {each: each.requires_grad for each in self._fixed}

    def check(self, model: nn.Module) -> None:
        """Called before a backward pass of the engine."""
        self._list.refresh(model)
        for name, parameter in self._list.named.items():
            trains = parameter.requires_grad
            if self._flags.get(parameter, trains) != trains:
                raise _refusal(name, "unfrozen" if trains else "frozen")
            if trains and parameter not in self._known:
                raise _refusal(name, "added")


def _refusal(name: str, change: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} was {change} after prepare(), and DeepSpeed trains the parameters that were trainable then. Make the "
        "change before prepare(), or prepare the unwrapped model again with a new optimizer. DDP and FSDP follow such "
        "changes."
    )
