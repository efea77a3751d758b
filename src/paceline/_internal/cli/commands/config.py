"""`paceline config`."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any

from paceline._internal.cli.parser import add_flag, add_setting
from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.settings.training import MIXED_PRECISION


def register(subparsers: Any) -> None:
    summary = "Write the config file that `paceline launch` reads, by answering a few questions."
    parser = subparsers.add_parser("config", help=summary, description=summary)
    parser.set_defaults(func=_ask, config_file=None)
    actions = parser.add_subparsers(title="without questions", metavar="")
    default = actions.add_parser("default", help="Write a file that uses all of this node's accelerators.")
    add_setting(default, MIXED_PRECISION)
    default.set_defaults(func=_write_default)
    update = actions.add_parser("update", help="Rewrite a file with today's keys, and keep its values.")
    update.set_defaults(func=_update)
    for each in (parser, default, update):
        where = "The file. Default: accelerate/default_config.yaml under HF_HOME."
        add_flag(each, "config_file", where, metavar="PATH", default=argparse.SUPPRESS)


def _path(args: argparse.Namespace) -> Path:
    from paceline._internal.core.config_file import default_config_path

    return Path(args.config_file).expanduser() if args.config_file else default_config_path()


def _ask(args: argparse.Namespace) -> None:
    from paceline._internal.cli.questionnaire import interview

    if not sys.stdin or not sys.stdin.isatty():
        raise UsageError("There is no terminal to ask questions on. Run `paceline config default`, which asks none.")
    try:
        content = interview()
    except EOFError:
        raise UsageError("The input ended before the last answer. Nothing was written.") from None
    _replace(_path(args), content)


def _write_default(args: argparse.Namespace) -> None:
    from paceline._internal.launch.basic_config import write_basic_config

    if path := write_basic_config(MIXED_PRECISION.resolve(flags=vars(args)).value, _path(args)):
        print(f"Wrote {path}.")


def _update(args: argparse.Namespace) -> None:
    from paceline._internal.core.config_file import BASE_CONFIG, load_config_from_file

    config = load_config_from_file(args.config_file)
    # These have no fixed default: writing one down would change what the file means.
    undecided = ("num_processes", "machine_rank", "distributed_type", "mixed_precision")
    content = {key: value for key, value in BASE_CONFIG.items() if key not in undecided} | config.content
    if config.content.get("compute_environment") == "AMAZON_SAGEMAKER":
        content = config.content
    _replace(config.path, content)
    for note in config.notes:
        print(f"The new file leaves this out: {note}")
    if config.retired:
        print(f"Removed {', '.join(config.retired)}, which had no effect.")


def _replace(path: Path, content: dict[str, Any]) -> None:
    from paceline._internal.core.config_file import write_config

    earlier = path.with_name(f"{path.name}.bak") if path.is_file() else None
    if earlier:
        try:
            shutil.copy2(path, earlier)
        except OSError as error:
            raise SettingError(f"Cannot keep a copy of {path}: {error.strerror}. Pass another --config_file.") from None
    write_config(content, path)
    print(f"Wrote {path}." + (f" The earlier file is {earlier.name}." if earlier else ""))
