"""`paceline launch`."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from paceline._internal.cli.parser import LaunchParser, add_settings
from paceline._internal.core.errors import PacelineError
from paceline._internal.core.settings import all_settings, platforms
from paceline._internal.core.settings.launching import DRY_RUN

_SUMMARY = "Run a script on one or more processes, with `import accelerate` giving Paceline."
_USAGE = "paceline launch [flags] script.py [arguments of the script]"


def launch_command_parser(subparsers: Any = None) -> LaunchParser:
    """Build the parser of the launcher's arguments.

    Args:
        subparsers: What `add_subparsers` returned, if the parser is to be the command `launch` of another one.
    """
    parser = LaunchParser(
        prog="paceline launch", usage=_USAGE, description=f"{_SUMMARY} Flags take hyphens or underscores."
    )
    if subparsers is not None:
        subparsers.add_parser("launch", help=_SUMMARY)
        subparsers.choices["launch"] = parser  # `add_parser` makes parsers of its parent's class only.
    parser.refused = platforms.REFUSED_FLAGS
    add_settings(parser, all_settings(), last_topic=platforms.TOPIC)
    parser.add_argument("training_script", help="The script, or with -m the module. What follows is passed on to it.")
    parser.set_defaults(func=launch_command)
    return parser


def launch_command(args: argparse.Namespace) -> None:
    """Run a job. If it fails, exit with its code.

    Args:
        args: The arguments, as the parser from `launch_command_parser` returns them.
    """
    try:
        code = _launch(args, may_replace_process=False)
    except PacelineError as error:
        print(f"paceline: {error}", file=sys.stderr)
        code = 2
    if code:
        raise SystemExit(code)


def register(subparsers: Any) -> None:
    launch_command_parser(subparsers).set_defaults(func=lambda args: _launch(args, may_replace_process=True))


def _launch(args: argparse.Namespace, may_replace_process: bool) -> int:
    from paceline._internal.launch.dry_run import describe_job
    from paceline._internal.launch.planning import plan_job
    from paceline._internal.launch.run import run_job, submit_job

    job = plan_job(vars(args), args.training_script, args.training_script_args)
    if job.is_remote:
        return submit_job(job, args.training_script, args.training_script_args)
    if job[DRY_RUN].value:
        print(describe_job(job))
        return 0
    return run_job(job, may_replace_process)
