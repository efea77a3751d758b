"""Every setting, and the one rule that resolves them: code, flag, environment, config file, default.

Each module of this package other than `setting` and `parsers` declares the settings of one topic. Declaring a setting
gives it its launch flag, its config key and its way to the launched processes.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any

from paceline._internal.core.settings.setting import Given, Resolved, Setting, conflict, export

__all__ = ["Given", "Resolved", "Setting", "all_settings", "conflict", "export"]


@functools.cache
def all_settings() -> tuple[Setting[Any], ...]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    declared = [value for module in modules for value in vars(module).values() if isinstance(value, Setting)]
    return tuple(dict.fromkeys(declared))
