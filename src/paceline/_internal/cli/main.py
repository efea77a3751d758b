"""The entry point."""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from paceline import __version__
from paceline._internal.cli import commands
from paceline._internal.cli.parser import Parser
from paceline._internal.core.errors import PacelineError


def build_parser() -> Parser:
    parser = Parser(prog="paceline", description="Run a plain PyTorch training loop on any hardware.")
    parser.add_argument("--version", action="version", version=f"paceline {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(arguments)
    try:
        sys.exit(args.func(args))
    except PacelineError as error:
        print(f"paceline: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # As in `paceline env | head`. Python would fail again when it flushes at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def launch_main() -> None:
    """Run `paceline launch` with this program's arguments."""
    main(["launch", *sys.argv[1:]])
