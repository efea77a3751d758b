"""From `log_with` to trackers."""

from __future__ import annotations

import os
from typing import Any

from paceline._internal.core.enums import LoggerType
from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.core.packages import is_installed
from paceline._internal.runtime.process import warn
from paceline._internal.tracking import hosted, local
from paceline._internal.tracking.base import GeneralTracker, LibraryTracker

Choice = GeneralTracker | type[GeneralTracker]

LOGGER_TYPE_TO_CLASS: dict[str, type[GeneralTracker]] = {
    each.name: each
    for module in (local, hosted)
    for each in vars(module).values()
    if isinstance(each, type) and issubclass(each, LibraryTracker) and hasattr(each, "name")
}


def register_tracker_class(tracker_class: type[GeneralTracker]) -> None:
    """Let `log_with` name a tracker of your own.

    Args:
        tracker_class: A subclass of `GeneralTracker`. Its constructor gets the project's name, then the logging folder
            if it requires one, and then its entry of `init_kwargs` as keyword arguments.
    """
    is_tracker = isinstance(tracker_class, type) and issubclass(tracker_class, GeneralTracker)
    name = getattr(tracker_class, "name", None)
    if not (is_tracker and name and isinstance(name, str) and hasattr(tracker_class, "requires_logging_directory")):
        raise SettingError(
            f"{tracker_class!r} must derive from GeneralTracker, with the class attributes name and "
            "requires_logging_directory."
        )
    LOGGER_TYPE_TO_CLASS[name] = tracker_class


def known_names() -> list[str]:
    return list(LOGGER_TYPE_TO_CLASS)


def choose_trackers(log_with: Any, has_logging_dir: bool) -> list[Choice]:
    entries = list(log_with) if isinstance(log_with, (list, tuple, set)) else [log_with] if log_with else []
    chosen: list[Choice] = []
    for entry in entries:
        if isinstance(entry, GeneralTracker) or entry in LOGGER_TYPE_TO_CLASS.values():
            chosen.append(entry)
        elif str(entry).lower() == "all":
            usable = (
                each for each in LOGGER_TYPE_TO_CLASS.values() if has_logging_dir or not each.requires_logging_directory
            )
            chosen += [each for each in usable if _is_available(each)]
        elif str(entry).lower() != "none":
            chosen += _named(str(entry), has_logging_dir)
    return list(dict.fromkeys(chosen))


def entry_for(choice: Choice) -> Any:
    """How a choice reads in `accelerator.log_with`."""
    if isinstance(choice, GeneralTracker):
        return choice
    return LoggerType(choice.name) if choice.name in LoggerType.list() else choice.name


def filter_trackers(log_with: Any, logging_dir: str | os.PathLike[str] | None = None) -> list[Any]:
    """The trackers that `Accelerator(log_with=...)` would use, each once. Instances stay, and the rest are names.

    Args:
        log_with: Names, `LoggerType`s, trackers or `"all"`.
        logging_dir: The folder for trackers that write files.
    """
    chosen = choose_trackers(log_with, logging_dir is not None)
    return [_name_of(each) if isinstance(each, type) else each for each in chosen]


def get_available_trackers() -> list[Any]:
    """The names of the trackers that `"all"` stands for here."""
    return [_name_of(each) for each in LOGGER_TYPE_TO_CLASS.values() if _is_available(each)]


def _name_of(kind: type[GeneralTracker]) -> str:
    return LoggerType(kind.name) if kind.name in LoggerType.list() else kind.name


def _named(name: str, has_logging_dir: bool) -> list[Choice]:
    kind = LOGGER_TYPE_TO_CLASS.get(name) or LOGGER_TYPE_TO_CLASS.get(name.lower())
    if kind is None:
        known = known_names()
        raise SettingError(
            f"log_with has {name!r}, but the trackers are: all, {', '.join(known)}.{suggestion(name, known)}"
        )
    if issubclass(kind, LibraryTracker) and not _is_available(kind):
        warn(f"Nothing will be logged to {name}, because it is not installed. Run: pip install {kind.package}")
        return []
    if kind.requires_logging_directory and not has_logging_dir:
        raise SettingError(f"The {name} tracker writes files, and has no folder. Pass Accelerator(project_dir=...).")
    return [kind]


def _is_available(kind: type[GeneralTracker]) -> bool:
    return not issubclass(kind, LibraryTracker) or is_installed(kind.module)
