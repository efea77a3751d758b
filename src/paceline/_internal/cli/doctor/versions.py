"""Checks of Accelerate's version, as libraries write them, answered with the version that the drop-in reports."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from paceline._internal.compat.version import reported_version
from paceline._internal.core.packages import STR_OPERATION_TO_FUNC


def advice() -> str:
    return f"The drop-in reports version {reported_version()}, and PACELINE_DROPIN_VERSION sets another."


def unmet_requirement(text: str) -> Requirement | None:
    """The requirement that `text` spells, if it is on `accelerate` and excludes the drop-in's version."""
    try:
        requirement = Requirement(text.strip())
    except InvalidRequirement:
        return None
    is_ours = requirement.name.lower() == "accelerate"
    return requirement if is_ours and not requirement.specifier.contains(reported_version(), prereleases=True) else None


def _version_of(distribution: str) -> str:
    if distribution != "accelerate":
        raise LookupError(distribution)
    return reported_version()


def _compare(library_or_version: str | Version, operation: str, requirement_version: str) -> bool:
    is_name = isinstance(library_or_version, str)
    found = Version(_version_of(str(library_or_version))) if is_name else library_or_version
    return bool(STR_OPERATION_TO_FUNC[operation](found, Version(requirement_version)))


# The functions of the standard library, setuptools, Accelerate, transformers and diffusers that read the version.
# Each raises if it is asked about another package.
READERS: dict[str, Callable[..., Any]] = {
    "version": _version_of,
    "get_distribution": lambda name: SimpleNamespace(version=_version_of(name)),
    "distribution": lambda name: SimpleNamespace(version=_version_of(name)),
    "compare_versions": _compare,
    "is_accelerate_available": lambda min_version: _compare("accelerate", ">=", min_version),
    "is_accelerate_version": lambda operation, version: _compare("accelerate", operation, version),
}

# What code does to a version before it compares it.
CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("parse", "parse_version", "Version", "LooseVersion"), Version),
    **{kind.__name__: kind for kind in (int, str, tuple, list)},
    "map": lambda function, values: [function(each) for each in values],
}
ATTRIBUTES = frozenset({"version", "base_version", "public", "release", "major", "minor", "micro"})
METHODS = frozenset({"split", "startswith"})
