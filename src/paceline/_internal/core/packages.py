"""Questions about installed packages, answered without importing them."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import operator
from types import ModuleType

from packaging.version import Version

from paceline._internal.core.errors import MissingPackageError, SettingError

STR_OPERATION_TO_FUNC = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


def is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    # A bare folder of that name, such as a `wandb` log folder, is no installation.
    return spec is not None and spec.origin is not None


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional module, or say how to install it."""
    top_level = module.partition(".")[0]
    if not is_installed(top_level):
        raise MissingPackageError(
            f"{purpose} needs {top_level}, which is not installed. Run: pip install {package or top_level}"
        )
    return importlib.import_module(module)


def compare_versions(library_or_version: str | Version, operation: str, requirement_version: str) -> bool:
    """Compare a version, or the version of the named package, with another.

    Args:
        library_or_version: The name of an installed package, or a `packaging.version.Version`.
        operation: One of `<`, `<=`, `==`, `!=`, `>=` and `>`.
        requirement_version: The version to compare with, such as `"2.10"`.
    """
    if operation not in STR_OPERATION_TO_FUNC:
        raise SettingError(f"Unknown comparison {operation!r}. Use one of: {', '.join(STR_OPERATION_TO_FUNC)}.")
    if isinstance(library_or_version, str):
        library_or_version = Version(Version(importlib.metadata.version(library_or_version)).public)
    return bool(STR_OPERATION_TO_FUNC[operation](library_or_version, Version(requirement_version)))


def is_torch_version(operation: str, version: str) -> bool:
    """Compare the installed torch with `version`, as in `is_torch_version(">=", "2.10")`.

    Args:
        operation: One of `<`, `<=`, `==`, `!=`, `>=` and `>`.
        version: The version to compare with.
    """
    return compare_versions("torch", operation, version)
