"""DeepSpeed's JSON config, read by dotted keys."""

from __future__ import annotations

import base64
import copy
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.runtime.process import warn

AUTO = "auto"
_MAX_DEPTH = 32


class HfDeepSpeedConfig:
    """A copy of a DeepSpeed config. transformers derives its own classes from this one.

    Args:
        config_file_or_dict: A dict, a file's path, JSON text, or that text in base64.
    """

    def __init__(self, config_file_or_dict: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        self.config = _read(config_file_or_dict)
        is_file = not isinstance(config_file_or_dict, Mapping) and os.path.isfile(config_file_or_dict)
        self.source = f"from {config_file_or_dict}" if is_file else "from DeepSpeed's config"

    def set_stage_and_offload(self) -> None:
        """Check the stage after `config` has been changed. The questions below always read `config` as it is."""
        stage = self.get_value("zero_optimization.stage", 0)
        if stage not in (0, 1, 2, 3):
            raise SettingError(f"zero_optimization.stage is {stage!r} ({self.source}), but it must be 0, 1, 2 or 3.")

    def find_config_node(self, ds_key_long: str) -> tuple[dict[str, Any] | None, str]:
        """The dict that would hold a key, if it exists, and the key's last part.

        Args:
            ds_key_long: A dotted key, such as `"zero_optimization.stage"`.
        """
        *path, last = ds_key_long.split(".")
        node: Any = self.config
        for part in path:
            node = node.get(part) if isinstance(node, dict) else None
        return node if isinstance(node, dict) else None, last

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        """The value of a key.

        Args:
            ds_key_long: A dotted key, such as `"zero_optimization.stage"`.
            default: What to return if the key is absent.
        """
        node, key = self.find_config_node(ds_key_long)
        return default if node is None else node.get(key, default)

    def del_config_sub_tree(self, ds_key_long: str, must_exist: bool = False) -> None:
        """Remove a key, with everything under it.

        Args:
            ds_key_long: A dotted key, such as `"zero_optimization.stage"`.
            must_exist: Raise if the key is absent.
        """
        node, key = self.find_config_node(ds_key_long)
        if node is not None and key in node:
            del node[key]
        elif must_exist:
            raise SettingError(f"DeepSpeed's config has no {ds_key_long} to delete.")

    def is_true(self, ds_key_long: str) -> bool:
        """Whether the key is present and true.

        Args:
            ds_key_long: A dotted key, such as `"zero_optimization.stage"`.
        """
        return bool(self.get_value(ds_key_long))

    def is_false(self, ds_key_long: str) -> bool:
        """Whether the key is present and false.

        Args:
            ds_key_long: A dotted key, such as `"zero_optimization.stage"`.
        """
        return not self.get_value(ds_key_long, True) and self.get_value(ds_key_long) is not None

    def is_zero2(self) -> bool:
        return bool(self.get_value("zero_optimization.stage") == 2)

    def is_zero3(self) -> bool:
        return bool(self.get_value("zero_optimization.stage") == 3)

    def is_offload(self) -> bool:
        devices = {self.get_value(f"zero_optimization.offload_{part}.device") for part in ("optimizer", "param")}
        return bool(self.get_value("zero_optimization.stage")) and not devices.isdisjoint({"cpu", "nvme"})


def put(config: dict[str, Any], key: str, value: Any) -> None:
    *path, last = key.split(".")
    for part in path:
        config = config.setdefault(part, {})
    config[last] = value


def leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _read(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        _require_shallow(given, "DeepSpeed's config")
        return copy.deepcopy(dict(given))
    if not isinstance(given, (str, os.PathLike)):
        raise SettingError(f"DeepSpeed's config is a {type(given).__name__}. Pass a dict or the path of a JSON file.")
    is_file = os.path.isfile(given)
    name = f"DeepSpeed's config {given}" if is_file else "DeepSpeed's config"
    try:
        text = Path(given).read_bytes() if is_file else _inline(str(given))
        config = json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, name))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"Cannot read {name}: {error}") from None
    if not isinstance(config, dict):
        raise SettingError(f'{name} must hold a JSON object, such as {{"zero_optimization": {{"stage": 2}}}}.')
    _require_shallow(config, name)
    return config


def _require_shallow(value: Any, name: str, depth: int = 0) -> None:
    """Copying and walking a config recurse."""
    if depth > _MAX_DEPTH:
        raise SettingError(f"Cannot read {name}: it is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
    for each in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        _require_shallow(each, name, depth + 1)


def _inline(text: str) -> str:
    if text.lstrip().startswith("{"):
        return text
    try:
        decoded = base64.urlsafe_b64decode(text).decode()
    except ValueError:
        decoded = ""
    if not decoded.lstrip().startswith("{"):
        raise ValueError(f"there is no file {text}. Check the path.")
    return decoded


def _unique(pairs: list[tuple[str, Any]], name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key} appears twice, with different values. Keep one.")
        if key in found:
            warn(f"{name} has the key {key} twice, with the same value. Remove one.")
        found[key] = value
    return found
