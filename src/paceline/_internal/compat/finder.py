"""The import finder that answers for `accelerate`. It runs at the start of Python processes, so it imports little."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec

from paceline._internal.compat.missing import no_such_module
from paceline._internal.compat.paths import MODULES
from paceline._internal.compat.public_module import PublicModule
from paceline._internal.core.import_hooks import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import CodeType, ModuleType
    from typing import Any

_ALIAS = "accelerate"


def _own_name(alias: str) -> str:
    return "paceline" + alias.removeprefix(_ALIAS)


class DropIn:
    """Finder and loader. Submodules are Paceline's own module objects, so a patch of one is a patch of both."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top, *rest = name.split(".")
        if top != _ALIAS:
            return None
        own = importlib.util.find_spec(_own_name(name)) if not rest or rest[0] in MODULES else None
        if own is None:
            # Returning None would let another finder load a second copy, or a part of the real package.
            raise ModuleNotFoundError(no_such_module(name), name=name)
        loader: Any = self
        return ModuleSpec(name, loader, origin=own.origin, is_package=own.submodule_search_locations is not None)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        own = importlib.import_module(_own_name(module.__name__))
        if module.__name__ == _ALIAS:
            vars(module).update(
                __file__=own.__file__,
                __getattr__=_top_level_name,
                __dir__=own.__dir__,
            )
            module.__class__ = PublicModule
            return
        # Importing a child later would overwrite a function of the same name in its parent, such as `utils.tqdm`.
        for name, loaded in list(sys.modules.items()):
            if loaded is own or name.startswith(f"{own.__name__}."):
                sys.modules[_ALIAS + name.removeprefix("paceline")] = loaded

    def get_code(self, name: str) -> CodeType:
        """For `python -m accelerate.commands.launch`."""
        return compile(f"import runpy; runpy.run_module({_own_name(name)!r}, run_name='__main__')", name, "exec")

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        if str(getattr(context, "name", "")).lower() != _ALIAS:
            return ()
        distributions: Iterable[Any] = importlib.import_module("paceline._internal.compat.metadata").stand_ins(context)
        return distributions

    def invalidate_caches(self) -> None:
        """Nothing is cached."""


def _top_level_name(name: str) -> Any:
    if name in MODULES:
        return importlib.import_module(f"{_ALIAS}.{name}")
    if name == "__version__":  # Settings are too heavy to load with the module.
        return importlib.import_module("paceline._internal.compat.version").reported_version()
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    found = getattr(importlib.import_module("paceline"), name, None)
    if found is None or isinstance(found, type(sys)):  # Paceline's other modules have no counterpart.
        raise AttributeError(name)
    return found


def is_installed() -> bool:
    return any(isinstance(finder, DropIn) for finder in sys.meta_path)


def install() -> None:
    if is_installed():
        return
    if _ALIAS in sys.modules:
        from paceline._internal.core.errors import UsageError

        raise UsageError(
            "paceline.install() came too late: Hugging Face's accelerate is already imported. Call it before importing "
            "transformers, peft, trl or diffusers, or start the script with `paceline launch`."
        )
    sys.meta_path.insert(0, DropIn())
    when_imported("transformers", _extend_transformers)


def _extend_transformers() -> None:
    importlib.import_module("paceline._internal.integrations.transformers").extend_transformers()
