"""`paceline tpu-config`."""

from __future__ import annotations

import argparse
import functools
import shlex
from pathlib import Path
from typing import Any

from paceline._internal.cli.parser import add_flag
from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import platforms


def register(subparsers: Any) -> None:
    summary = "Run set-up commands on every worker of a TPU pod, through gcloud."
    parser = subparsers.add_parser("tpu-config", help=summary, description=summary)
    parser.set_defaults(func=_configure)
    add = functools.partial(add_flag, parser)
    add("config_file", "Gives what the flags do not. Default: default_config.yaml, if any.", metavar="PATH")
    add("tpu_name", platforms.TPU_NAME.help, metavar="NAME")
    add("tpu_zone", platforms.TPU_ZONE.help, metavar="ZONE")
    add("command", "A line for the workers' shell, or a program and its arguments.", action="append", nargs="+")
    add("command_file", "A shell script on this computer. It runs before any --command.", metavar="PATH")
    add("install_paceline", "First install Paceline from this URL, or path on the workers.", metavar="SOURCE")
    add("use_alpha", "Use `gcloud alpha`.", action="store_true")
    add("debug", "Print the gcloud command, and stop.", action="store_true")
    add("install_accelerate", argparse.SUPPRESS, action="store_true")
    add("accelerate_version", argparse.SUPPRESS)


def _configure(args: argparse.Namespace) -> int:
    from paceline._internal.core.config_file import find_config
    from paceline._internal.launch.tpu.pod import run_on_workers

    if args.install_accelerate or args.accelerate_version:
        raise SettingError("A pod needs Paceline in place of Accelerate. Pass --install_paceline with its URL.")
    config = find_config(args.config_file)
    file = config.settings if config else {}
    script = args.command_file
    commands = [words[0] if len(words) == 1 else shlex.join(words) for words in args.command or ()]
    if not script and not commands:
        script, commands = platforms.COMMAND_FILE.resolve(file=file).value, platforms.COMMANDS.resolve(file=file).value
    # `set -e` alone goes on after `a && b` has failed at `a`.
    commands = [f"{command}\n(exit $?)" for command in commands]
    lines = [*_installation(args.install_paceline), *([_read(script)] if script else []), *commands]
    if not lines:
        raise SettingError("There is nothing to run. Pass --command or --command_file, or write commands in the file.")
    name, zone = (each.resolve(flags=vars(args), file=file).value for each in (platforms.TPU_NAME, platforms.TPU_ZONE))
    # A line each, so that a comment ends with its command. The first failure ends the rest.
    return run_on_workers(name, zone, "\n".join(["set -e", *lines]), only_show=args.debug, alpha=args.use_alpha)


def _installation(source: str | None) -> list[str]:
    if source is None:
        return []
    if "/" not in source:
        raise SettingError(f"Paceline is not on PyPI, so {source!r} would be another package. Give a URL or a path.")
    return [shlex.join(["python3", "-m", "pip", "install", "--", source])]


def _read(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingError(f"Cannot read command_file {path}: {error}. Name a text file on this computer.") from None
