"""An argument parser whose errors are short, and the flags that settings give it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from paceline._internal.core.errors import SettingError, UnsupportedError, suggestion
from paceline._internal.core.settings import Setting, platforms

_FIRST_TOPICS = ("Hardware", "Training", "Processes", "Output", "Several nodes", "Stuck jobs")


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nRun `{self.prog} --help` for the options.\n")


class LaunchParser(Parser):
    """Reads the launcher's flags up to the script. What follows is the script's, and argparse never sees it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.refused: Mapping[str, str] = {}

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        words = list(sys.argv[1:] if args is None else args)
        end = 0
        while end < len(words) and words[end].startswith("-") and words[end] != "--":
            try:
                words[end], takes_next = self.read_flag(words[end])
            except UnsupportedError as error:
                self.exit(2, f"{self.prog}: {error}\n")
            except SettingError as error:
                self.error(str(error))
            end += 1 + takes_next
        end += 1 + (words[end : end + 1] == ["--"])
        parsed, unknown = super().parse_known_args(words[:end], namespace)
        parsed.training_script_args = words[end:]
        return parsed, unknown

    def read_flag(self, word: str) -> tuple[str, bool]:
        """The flag with underscores, and whether the next word is its value."""
        actions = self._option_string_actions
        if not word.startswith("--") and word[:2] in actions:
            return word, len(word) == 2 and actions[word].nargs != 0
        written, equals, value = word.partition("=")
        flag = written[:2] + written[2:].replace("-", "_")
        if flag not in actions:
            for start, reason in self.refused.items():
                if flag.startswith(start):
                    raise UnsupportedError(f"{written} is not supported. {reason}")
            raise SettingError(f"There is no flag {written}.{suggestion(flag, actions)}")
        if actions[flag].nargs == "?" and not equals:  # The next word is the script.
            return f"{flag}={actions[flag].const}", False
        return flag + equals + value, not equals and actions[flag].nargs != 0


def add_flag(parser: argparse.ArgumentParser, name: str, help: str, *aliases: str, **options: Any) -> None:
    """Add a flag that can be written with underscores or with hyphens."""
    parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *aliases]), help=help, **options)


def add_setting(parser: argparse.ArgumentParser, setting: Setting[Any]) -> None:
    add_flag(parser, setting.name, setting.help.replace("%", "%%"), *setting.aliases, **_options_of(setting))


def _options_of(setting: Setting[Any]) -> dict[str, Any]:
    """Values stay text here, and are read when a setting is resolved."""
    if setting.may_have_value:
        return {"nargs": "?", "const": "true", "metavar": "=VALUE"}
    if setting.switch:
        return {"action": "store_true", "default": None}
    return {"action": "append" if setting in platforms.REPEATABLE else "store", "metavar": "VALUE"}


def add_settings(parser: argparse.ArgumentParser, settings: Iterable[Setting[Any]], last_topic: str) -> None:
    """Add the flags of `paceline launch`, grouped by topic. `LaunchParser` reads hyphens in them itself."""
    flags = [setting for setting in settings if setting.flag]
    topics = dict.fromkeys([*_FIRST_TOPICS, *(each.topic for each in flags if each.topic != last_topic), last_topic])
    groups = {topic: parser.add_argument_group(topic) for topic in topics}
    for setting in flags:
        names = (f"--{setting.name}", *setting.aliases)
        groups[setting.topic].add_argument(*names, help=setting.help.replace("%", "%%"), **_options_of(setting))
