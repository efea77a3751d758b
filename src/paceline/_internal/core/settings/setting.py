"""What a setting is, and how it gets its value."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from paceline._internal.core.errors import SettingError

T = TypeVar("T")

# The launcher hands values on in environment variables. This one says where each of them came from.
_ORIGINS = "PACELINE_SETTING_ORIGINS"


class Given(NamedTuple):
    """A value as the user wrote it, and where."""

    value: Any
    source: str


@dataclass(frozen=True, eq=False)
class Setting(Generic[T]):
    """One setting.

    Attributes:
        name: Its flag, its key in a config file and its argument in code.
        parse: Reads a value of any origin. Its `ValueError` completes the sentence "It must be ...".
        topic: Its heading in `paceline launch --help`.
        env: The variable that sets it, and that carries it to launched processes.
        section: The mapping of a config file that holds the key, if it is not at the top.
        switch: The flag takes no value.
        may_have_value: The switch takes one after an equals sign.
        flag: False for keys that only a config file can set.
        aliases: Other spellings of the flag.
    """

    name: str
    parse: Callable[[Any], T]
    default: T
    help: str
    topic: str = "Training"
    env: str | None = None
    section: str | None = None
    switch: bool = False
    flag: bool = True
    aliases: tuple[str, ...] = ()
    may_have_value: bool = field(default=False, kw_only=True)

    @property
    def key(self) -> str:
        """Its path in a config file."""
        return f"{self.section}.{self.name}" if self.section else self.name

    def resolve(
        self,
        code: object = None,
        flags: Mapping[str, Any] | None = None,
        file: Mapping[str, Given] | None = None,
    ) -> Resolved[T]:
        """The value from the first source that has one. `None` means that a source is silent."""
        if code is not None:
            return self.read(Given(code, "set in code"))
        if flags and flags.get(self.name) is not None:
            return self.read(Given(flags[self.name], f"from the flag --{self.name}"))
        if self.env and os.environ.get(self.env):
            return self.read(_from_environment(self.env))
        if file and self.key in file and file[self.key].value is not None:
            return self.read(file[self.key])
        return Resolved(self, self.default, "the default", is_given=False)

    def read(self, given: Given) -> Resolved[T]:
        try:
            return Resolved(self, self.parse(given.value), given.source, is_given=True)
        except ValueError as error:
            raise SettingError(f"{self.name} is {given.value!r} ({given.source}), but it must be {error}.") from None


@dataclass(frozen=True)
class Resolved(Generic[T]):
    """A setting's value, and where it came from."""

    setting: Setting[T]
    value: T
    source: str
    is_given: bool

    def __str__(self) -> str:
        return f"{self.setting.name}={self.value!r} ({self.source})"


def conflict(first: object, second: object, fix: str) -> SettingError:
    """The error for two settings that cannot hold together."""
    return SettingError(f"{first} contradicts {second}. {fix}")


def export(settings: Iterable[Resolved[Any]]) -> dict[str, str]:
    """Environment variables that give a child process these values, with their sources."""
    origins = {
        resolved.setting.env: (_as_text(resolved.value), resolved.source)
        for resolved in settings
        if resolved.setting.env and resolved.is_given and resolved.value is not None
    }
    return {name: text for name, (text, _) in origins.items()} | {_ORIGINS: json.dumps(origins)}


def _as_text(value: object) -> str:
    return json.dumps(value) if isinstance(value, (bool, list, tuple, dict)) else str(value)


def _from_environment(name: str) -> Given:
    text = os.environ[name]
    exported, source = json.loads(os.environ.get(_ORIGINS) or "{}").get(name, (None, None))
    return Given(text, source if exported == text else f"from the environment variable {name}")
