"""A change to one function of transformers, and whether it fits the installed version."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from paceline._internal.core.paths import PACKAGE_FOLDER
from paceline._internal.core.transformers_private.trainer import extend_method


@dataclass(frozen=True)
class Patch:
    """Makes `owner.name(...)` call `extension(original, ...)`. The owner is a class or a module.

    `parameters` are the names that the function's parameters must begin with, after `self`. Without an extension, the
    patch only states that the feature calls this function.
    """

    owner: Any
    name: str
    extension: Callable[..., Any] | None = None
    parameters: Sequence[str] = ()

    def misfit(self) -> str | None:
        """Why the installed version does not fit, if it does not."""
        label, function = f"{self.owner.__name__}.{self.name}", getattr(self.owner, self.name, None)
        if not callable(function):
            return f"it has no {label}"
        found = [name for name in inspect.signature(function).parameters if name != "self"]
        if found[: len(self.parameters)] != list(self.parameters):
            return f"{label} takes ({', '.join(found)}) instead of ({', '.join(self.parameters)})"
        return None

    def apply(self) -> None:
        if self.extension is None:
            return
        original = getattr(self.owner, self.name)
        extend_method(self.owner, self.name, self.extension)
        if isinstance(self.owner, ModuleType):  # Other modules, the script among them, may have imported it by name.
            for module in list(sys.modules.values()):
                # Any other way to look would make a lazy module load.
                names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
                names.update({key: getattr(self.owner, self.name) for key in list(names) if names.get(key) is original})


def runs_on_paceline() -> bool:
    """Whether transformers has got, or will get, Paceline when it imports `accelerate`."""
    try:
        spec = importlib.util.find_spec("accelerate")
    except ValueError:  # Something has put a module without a spec under that name.
        return False
    return spec is not None and spec.origin == str(PACKAGE_FOLDER / "__init__.py")
