"""Brings objects that an earlier release pickled up to today's attributes.

When the attributes of a picklable class change, add a subclass of the same name here, and point the old path to it in
`core/moved_names.txt`. Only old pickles name that path, so nothing else pays for the migration:

    @migration(count="num_samples")          # The attribute `count` is now `num_samples`.
    class Sampler(samplers.Sampler):
        def migrate(self, state):            # Optional: any other change, made in place after the renaming.
            state["replacement"] = False

An object has the subclass only while it is unpickled. Objects that refer back to it may be unfinished at that time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from paceline._internal.precision.fp8.adam import keep_first_moment_in_8_bits

_Class = TypeVar("_Class", bound=type)


def migration(**renamed: str) -> Callable[[_Class], _Class]:
    def set_state(self: Any, old_state: dict[str, Any]) -> None:
        kind = type(self)
        state = {renamed.get(name, name): value for name, value in old_state.items()}
        if hasattr(kind, "migrate"):
            kind.migrate(self, state)
        object.__setattr__(self, "__class__", kind.__bases__[0])
        if hasattr(type(self), "__setstate__"):
            self.__setstate__(state)
        else:
            vars(self).update(state)

    def decorate(kind: _Class) -> _Class:
        kind.__setstate__ = set_state  # type: ignore[attr-defined]
        return kind

    return decorate


class EightBitMoment(torch.optim.Adam):
    """What was the optimizer's class is now a step transform."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", type(self).__bases__[0])
        self.__setstate__(state)
        keep_first_moment_in_8_bits(self)


class EightBitMomentW(torch.optim.AdamW):
    __setstate__ = EightBitMoment.__setstate__
