"""The launcher, for programs that call it from Python."""

from paceline._internal.cli.commands.launch import launch_command, launch_command_parser
from paceline._internal.cli.main import launch_main as main

__all__ = ["launch_command", "launch_command_parser", "main"]

if __name__ == "__main__":
    main()
