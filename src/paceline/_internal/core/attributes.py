"""Scripts assign to the attributes of Paceline's objects. An assignment takes effect, or raises."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from paceline._internal.core.errors import UsageError


class FixedAttributeError(UsageError, AttributeError):
    """Assigning to this attribute would have no effect."""


class FixedAttributes:
    """Refuses new values for the attributes in `_fixed`, which maps each to what to do instead."""

    _fixed: ClassVar[Mapping[str, str]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed and (name in vars(self) or hasattr(type(self), name)):
            require_unchanged(self, name, value, self._fixed[name])
        else:
            super().__setattr__(name, value)


def require_unchanged(owner: object, name: str, value: object, fix: str) -> None:
    """Scripts often assign the value that is there already, which does no harm."""
    current = getattr(owner, name, None)
    is_text_of_it = isinstance(value, str) and value == str(current)
    if not (value is current or is_text_of_it or (value == current) is True):
        raise FixedAttributeError(f"Assigning to {type(owner).__name__}.{name} would have no effect. {fix}")


def belongs_to_wrapped(wrapper: object, wrapped: object, name: str) -> bool:
    """Whether a wrapper reads this attribute from the object inside it, and so must write it there too."""
    is_own = name.startswith("_") or name in vars(wrapper) or hasattr(type(wrapper), name)
    return not is_own and name in getattr(wrapped, "__dict__", ())
