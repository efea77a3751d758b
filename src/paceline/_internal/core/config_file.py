"""Reading and writing config files."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from paceline._internal.core.config_parser import Entry, error_at, note_repeat, read_entries
from paceline._internal.core.errors import SettingError
from paceline._internal.core.legacy_config_keys import (
    MEGATRON_SECTION,
    OLD_SECTIONS,
    RETIRED,
    SETTING_KEYS,
    UNCHECKED_SECTIONS,
    modernise,
)
from paceline._internal.core.settings import Given, Setting, all_settings
from paceline._internal.core.settings.launching import FLAGS_ONLY

# What Accelerate writes into every file, and needs in order to read one.
BASE_CONFIG = {
    "compute_environment": "LOCAL_MACHINE",
    "debug": False,
    "distributed_type": "NO",
    "machine_rank": 0,
    "mixed_precision": "no",
    "num_machines": 1,
    "num_processes": 1,
    "rdzv_backend": "static",
    "use_cpu": False,
}


@dataclass
class ConfigFile:
    """A checked file.

    Attributes:
        content: What it says, under today's keys and with values of the right types.
        settings: Its settings by their paths.
        retired: Its keys that no longer mean anything.
        notes: Warnings about keys that are passed over or repeated, each with its line.
    """

    path: Path
    content: dict[str, Any]
    settings: dict[str, Given]
    retired: list[str]
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dict(self.content)

    def __getattr__(self, name: str) -> Any:
        """Accelerate's config objects have an attribute for each key."""
        known = BASE_CONFIG | vars(self).get("content", {})
        if name not in known:
            raise AttributeError(f"The config file does not set {name}.")
        return known[name]


def default_config_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    return Path(os.environ.get("HF_HOME") or cache).expanduser() / "accelerate" / "default_config.yaml"


default_config_file = str(default_config_path())


def find_config(config_file: str | None) -> ConfigFile | None:
    """The named file, or else the default one if there is one."""
    return load_config_from_file(config_file) if config_file or _existing_default() else None


def load_config_from_file(config_file: str | os.PathLike[str] | None) -> ConfigFile:
    """Read and check a config file.

    Args:
        config_file: The path of a YAML or JSON file, or None for the default file.
    """
    path = Path(config_file).expanduser() if config_file else _existing_default() or default_config_path()
    known = _settings_by_file_key()
    sections = {key.partition(".")[0] for key in known if "." in key}
    config = ConfigFile(path, {}, {}, [])
    flat = _flatten(path, read_entries(path, config.notes), sections | OLD_SECTIONS, config.notes)
    for key, entry in modernise(path, flat, config.notes).items():
        value = entry.plain()
        if key not in known and key not in RETIRED and key != MEGATRON_SECTION:
            hint = _nearest(key, [*known, *sections])
            if key.partition(".")[0] not in UNCHECKED_SECTIONS:
                raise error_at(path, entry.line, f"there is no setting {key}.{hint}")
            config.notes.append(f"{path}, line {entry.line}: there is no setting {key}, so it has no effect.{hint}")
            continue
        if value in (None, "", {}):
            continue
        if key in RETIRED:
            config.retired.append(key)
            continue
        if key in known:
            setting = known[key]
            config.settings[setting.key] = Given(value, f"from {path}, line {entry.line}")
            parsed = setting.read(config.settings[setting.key]).value
            value = parsed if isinstance(parsed, (bool, int, float, str)) else value
        section, _, name = key.rpartition(".")
        (config.content.setdefault(section, {}) if section else config.content)[name] = value
    return config


def write_config(content: Mapping[str, Any], path: Path) -> None:
    """Write JSON or YAML, by the file's suffix. A failure leaves an earlier file whole."""
    as_json = path.suffix.lower() == ".json"
    text = json.dumps(content, indent=2, sort_keys=True) + "\n" if as_json else yaml.safe_dump(dict(content))
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise SettingError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _existing_default() -> Path | None:
    usual = default_config_path()
    return next((path for path in (usual, usual.with_suffix(".json")) if path.is_file()), None)


def _settings_by_file_key() -> dict[str, Setting[Any]]:
    file_keys = {own: written for written, own in SETTING_KEYS.items()}
    return {file_keys.get(each.key, each.key): each for each in all_settings() if each not in FLAGS_ONLY}


def _flatten(path: Path, entries: dict[str, Entry], sections: set[str], notes: list[str]) -> dict[str, Entry]:
    flat = {key: entry for key, entry in entries.items() if key not in sections}
    for section in entries:
        if section not in sections or entries[section].value is None:
            continue
        if not isinstance(entries[section].value, dict):
            raise error_at(path, entries[section].line, f"{section} is a section. Put its keys below it, indented.")
        for key, entry in entries[section].value.items():
            if flat.setdefault(f"{section}.{key}", entry) is not entry:
                note_repeat(path, f"{section}.{key}", flat[f"{section}.{key}"], entry, notes)
    return flat


def _nearest(key: str, known: list[str]) -> str:
    """Names are compared without their sections, since the indentation may be what is wrong."""
    section, _, name = key.rpartition(".")
    by_name = {each.rpartition(".")[2]: each for each in sorted(known, key=lambda k: k.rpartition(".")[0] == section)}
    close = difflib.get_close_matches(name, by_name, n=1)
    siblings = ", ".join(leaf for home, _, leaf in (each.rpartition(".") for each in known) if home == section)
    listing = f" The keys of {section} are {siblings}." if section and siblings else ""
    if not close:
        return listing or " Remove it. `paceline launch --help` lists the settings."
    home, _, meant = by_name[close[0]].rpartition(".")
    where = "" if home == section else f", under {home}" if home else ", at the top level"
    return f" Did you mean {meant}{where}?{listing}"
