"""Package metadata for the name `accelerate`, which libraries read before they import it."""

from __future__ import annotations

from importlib.metadata import Distribution, MetadataPathFinder
from typing import Any

from packaging.version import InvalidVersion, Version

from paceline._internal.compat.paths import INTERFACE_VERSION
from paceline._internal.compat.version import reported_version
from paceline._internal.core.paths import PACKAGE_FOLDER
from paceline._internal.core.settings.dropin import DROPIN_VERSION


class _StandIn(Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = (
            "Metadata-Version: 2.1\nName: accelerate\n"
            f"Version: {reported_version()}\nSummary: Paceline, answering to this name\n"
        )
        return {"METADATA": metadata, "top_level.txt": "accelerate\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return PACKAGE_FOLDER.parent / path


def stand_ins(context: Any) -> list[Distribution]:
    """Nothing if a recent or the chosen Accelerate is installed: sentence-transformers insists on its metadata."""
    installed = next(iter(MetadataPathFinder().find_distributions(context)), None)
    if (chosen := DROPIN_VERSION.resolve().value) is not None:
        return [] if installed is not None and installed.version == chosen else [_StandIn()]
    try:
        is_recent = installed is not None and Version(installed.version) >= Version(INTERFACE_VERSION)
    except (InvalidVersion, TypeError):
        is_recent = False
    return [] if is_recent else [_StandIn()]
