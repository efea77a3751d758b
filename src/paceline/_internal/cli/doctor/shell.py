"""The `accelerate` commands in a shell script, a Makefile or a notebook that the drop-in would refuse."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Iterator

from paceline._internal.cli.commands.launch import launch_command_parser
from paceline._internal.cli.parser import LaunchParser
from paceline._internal.core.errors import PacelineError, SettingError
from paceline._internal.core.settings import Given, all_settings

_LAUNCH = re.compile(r"(?:^|[\s;&|(/!@\"'])accelerate(?:[ \t]+|-|\.commands\.)launch[ \t]+((?:.*\\\r?\n)*.*)", re.M)
_SUBSTITUTION = re.compile(r"\$\(\(.*?\)\)|\$\(.*?\)|\$\{\{.*?\}\}|\$\{.*?\}|\{.*?\}|`.*?`")


def check_commands(text: str) -> Iterator[tuple[int, str]]:
    """Each refusal, with the line of its flag."""
    for command in _LAUNCH.finditer(text):
        start = text.rfind("\n", 0, command.start(1)) + 1
        if text[start : command.start(1)].lstrip().startswith(("#", "echo")):
            continue
        for word, message in _refusals(_words(command[1])):
            yield text.count("\n", 0, command.start(1) + max(command[1].find(word), 0)) + 1, message


def _words(arguments: str) -> list[str]:
    """As many words as can be told. The command may stand inside quotes that close after it."""
    lexer = shlex.shlex(_SUBSTITUTION.sub("$", re.sub(r"\\\r?\n", " ", arguments)), posix=True)
    lexer.whitespace_split, words = True, []
    try:
        for word in lexer:
            words.append(word)
    except ValueError:
        pass
    return words


@functools.cache
def _parser() -> LaunchParser:
    return launch_command_parser()


def _refusals(words: list[str]) -> Iterator[tuple[str, str]]:
    while words and words[0].startswith("-") and words[0] != "--":
        word = words.pop(0)
        written = word.partition("=")[0]
        if "$" in written:
            return
        try:
            flag, takes_next = _parser().read_flag(word)
        except PacelineError as error:
            yield written, str(error)
            del words[: bool(words and "=" not in word and not words[0].startswith("-"))]
            continue
        flag, _, value = flag.partition("=")
        value = words.pop(0) if takes_next and words else value
        for setting in all_settings():
            if flag == f"--{setting.name}" and value and not re.search("[$<]", value):
                try:
                    setting.read(Given(value, f"from the flag {flag}"))
                except SettingError as error:
                    yield written, str(error)
