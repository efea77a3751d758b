"""The config files that `launch` would refuse, and the requirements that the drop-in's version does not meet."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from paceline._internal.cli.doctor import versions
from paceline._internal.cli.doctor.findings import Finding, Verdict
from paceline._internal.compat.paths import INTERFACE_VERSION
from paceline._internal.core.config_file import load_config_from_file
from paceline._internal.core.errors import PacelineError
from paceline._internal.launch.planning import refuse_unsupported

_KEYS = ("compute_environment", "distributed_type")  # Accelerate writes both into every file.
_TOP_LEVEL_KEY = re.compile(rf"^\W?({'|'.join(_KEYS)})\W?\s*:", re.M)
_TEMPLATE = re.compile(r"\{\{|\{%|\$\{?\w")
_REQUIREMENT = re.compile(r"(?<![\w.-])accelerate(\[.*?\])?(\s*,?\s*[<>=!~]=?\s*[\w.*]+)+", re.I)


def check_config(path: Path, text: str) -> Iterator[Finding]:
    if not _is_config(path, text):
        return
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # These are about what Accelerate passes over too.
            refuse_unsupported(load_config_from_file(path))
    except PacelineError as error:
        place = re.search(rf"{re.escape(str(path))}, line (\d+)(: )?", str(error))
        message = str(error).removeprefix(place[0]) if place else str(error)
        if _TEMPLATE.search(text):
            yield Finding(path, 1, Verdict.UNREAD, "This config file is a template. Check one that is filled in.")
        else:
            yield Finding(path, int(place[1]) if place else 1, Verdict.FAILS, message)


def _is_config(path: Path, text: str) -> bool:
    if path.suffix.lower() != ".json":
        return bool(_TOP_LEVEL_KEY.search(text))
    with contextlib.suppress(ValueError, RecursionError):
        content = json.loads(text)
        return isinstance(content, dict) and any(key in content for key in _KEYS)
    return all(key in text for key in _KEYS)


def check_requirements(path: Path, text: str) -> Iterator[Finding]:
    """Only pip reads these, and the drop-in works beside any Accelerate, so they stop nothing."""
    for number, line in enumerate(text.split("\n"), 1):
        for written in _REQUIREMENT.finditer(line.partition("#")[0]):
            if requirement := versions.unmet_requirement(written[0]):
                message = f"The project is written for {requirement}."
                yield Finding(path, number, Verdict.DIFFERS, f"{message} Paceline follows {INTERFACE_VERSION}.")
