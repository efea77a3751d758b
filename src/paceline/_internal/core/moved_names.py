"""Keeps the import paths of earlier releases alive, because pickles and installed scripts hold them."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


@functools.cache
def moved_names() -> dict[str, str]:
    """Today's path for each old one. A path that ends in `*` stands for all the names of a module."""
    lines = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines()
    return dict(line.split() for line in lines if line and not line.startswith("#"))


def resolve(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def find_old_module(name: str) -> ModuleSpec | None:
    """The spec of a module or a package that is gone, if it held any of the moved names."""
    if not any(old.startswith(f"{name}.") for old in moved_names()) or name in moved_names():
        return None
    loader: Any = _OldModuleLoader()
    return ModuleSpec(name, loader, is_package=True)


def under_old_paths(allowed: Iterable[Any]) -> list[tuple[Any, str]]:
    """Further entries for torch's list of safe globals, which knows each class on it by today's path only."""
    names = {each.__name__ for each in allowed if getattr(each, "__module__", "").startswith("paceline.")}
    return [(resolve(new), old) for old, new in moved_names().items() if new.rpartition(".")[2] in names]


class _OldModuleLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_old_attribute, module.__name__)


def _old_attribute(module: str, name: str) -> Any:
    table, path = moved_names(), f"{module}.{name}"
    if path in table:
        return resolve(table[path])
    if f"{module}.*" in table and (name == "__all__" or not name.startswith("_")):
        return resolve(table[f"{module}.*"].replace("*", name))
    if name == "__all__":
        return [old.rpartition(".")[2] for old in table if old.rpartition(".")[0] == module]
    if find_old_module(path):
        return importlib.import_module(path)
    raise AttributeError(f"{path} was internal to an earlier release of Paceline, and is gone.")
