"""Paceline runs a plain PyTorch training loop on any hardware.

Names load on first use, so importing this package does not import torch.
"""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False  # Every launched Python process imports this file, so it stays clear of `typing`.
if TYPE_CHECKING:
    from typing import Any

    from paceline._api import *  # noqa: F403

__version__ = "0.1.0"


def install() -> None:
    """Make `import accelerate` give Paceline in this process. Call it before anything imports that name."""
    importlib.import_module("paceline._internal.compat.finder").install()


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*__dir__()]
    if name.isidentifier() and not name.startswith("_"):
        if importlib.import_module("importlib.util").find_spec(f"paceline.{name}"):
            return importlib.import_module(f"paceline.{name}")
        api = importlib.import_module("paceline._api")
        if hasattr(api, name):
            return getattr(api, name)
    raise AttributeError(name)  # The module's class goes on from here.


def __dir__() -> list[str]:
    api = vars(importlib.import_module("paceline._api"))
    return sorted(["install", *(name for name in api if not name.startswith("_"))])


class _OldPathFinder:
    """Python asks this finder last, so it costs nothing until an old pickle names a module that has moved."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not name.startswith("paceline."):
            return None
        return importlib.import_module("paceline._internal.core.moved_names").find_old_module(name)


sys.meta_path.append(_OldPathFinder())
sys.modules[__name__].__class__ = importlib.import_module("paceline._internal.compat.public_module").PublicModule
