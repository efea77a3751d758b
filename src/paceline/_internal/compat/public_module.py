"""The class of the modules that stand for Accelerate's. It loads with `paceline`, so it imports little.

Accelerate's modules offer whatever they import for their own use, and programs rely on that. So a name that one public
module exports can be imported from every other. `__all__` and `dir()` keep to a module's own names.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from paceline._internal.compat.paths import MODULES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The names as they were exported, so that assigning over one in one module changes no other module.
_exported: dict[str, Any] = {}


class PublicModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "torch":  # Programs patch torch through Accelerate's import of it.
            return importlib.import_module(name)
        if not name.startswith("_") and is_exported(name):
            return _exported[name]
        missing = importlib.import_module("paceline._internal.compat.missing")
        raise missing.missing_name(self.__name__, name, sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):  # Python binds each module to its package once it has run.
            _adopt(value)
        elif callable(value) and not name.startswith("__"):
            _check_assignment(self.__name__, name, value)
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle and dill send the modules that a function uses, but know only the plain class."""
        return importlib.import_module, (self.__name__,)


def is_exported(name: str) -> bool:
    """Loads the public modules until one has the name."""
    for module in sorted(MODULES - {"commands"}, reverse=True):  # `utils` comes first, and has the most.
        if name in _exported:
            break
        importlib.import_module(f"paceline.{module}")
    return name in _exported


def _check_assignment(module: str, name: str, value: Any) -> None:
    original = _exported[name] if not name.startswith("_") and is_exported(name) else None
    if value is not original:
        importlib.import_module("paceline._internal.compat.patches").check_assignment(module, name, callable(original))


def _adopt(module: ModuleType) -> None:
    top, _, path = module.__name__.partition(".")
    first = path.partition(".")[0]
    if type(module) is not ModuleType or top != "paceline" or first not in MODULES or "__file__" not in vars(module):
        return
    names = vars(module).get("__all__") or [name for name in vars(module) if not name.startswith("_")]
    for name in names if first != "commands" else ():
        if not isinstance(value := getattr(module, name), ModuleType):
            _exported.setdefault(name, value)
    module.__class__ = PublicModule
    for name, loaded in list(sys.modules.items()):
        if name.startswith(f"{module.__name__}."):
            _adopt(loaded)
