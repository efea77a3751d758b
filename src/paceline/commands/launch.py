"""The launcher, for programs that call it from Python."""

import sys

from paceline._internal.cli.commands.launch import launch_command, launch_command_parser
from paceline._internal.cli.main import main as _run_command

__all__ = ["launch_command", "launch_command_parser", "main"]


def main() -> None:
    _run_command(["launch", *sys.argv[1:]])


if __name__ == "__main__":
    main()
