"""`paceline check`."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from paceline._internal.cli.parser import add_setting
from paceline._internal.core.errors import SettingError, UsageError
from paceline._internal.core.settings import training
from paceline._internal.core.settings.launching import CONFIG_FILE, MODULE

_PASSED_ON = (
    training.CPU,
    training.GLOBAL_BATCH_SIZE,
    training.GRADIENT_ACCUMULATION_STEPS,
    training.MIXED_PRECISION,
    training.SCHEDULER_UNIT,
    CONFIG_FILE,
    MODULE,
)
_LINES_OF_A_FAILURE = 30


def register(subparsers: Any) -> None:
    summary = "Run a script's first optimizer steps on 1 and on 2 ranks, and compare the weights."
    parser = subparsers.add_parser("check", help=summary, description=summary)
    parser.add_argument("--steps", type=int, default=5, help="How many optimizer steps to compare. Default: 5.")
    parser.add_argument(
        "--tolerance",
        type=float,
        help="The gap allowed, as a part of how far the weights moved. Default: 0.001, or 0.05 in mixed precision.",
    )
    for setting in _PASSED_ON:
        add_setting(parser, setting)
    parser.add_argument("script", help="The script, or with -m the module.")
    parser.add_argument("script_args", nargs=argparse.REMAINDER, help="Passed on untouched.")
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    if args.steps < 1 or not (args.tolerance or 0) >= 0:
        raise SettingError("--steps must be at least 1, and --tolerance at least 0.")
    import torch

    from paceline._internal.cli.comparison import compare, load_records

    args.cpu = args.cpu or torch.accelerator.device_count() < 2
    with tempfile.TemporaryDirectory(prefix="paceline-check-") as folder:
        one, two = (load_records(_record(args, ranks, Path(folder))) for ranks in (1, 2))
    verdict = compare(one, two, args.tolerance)
    print(verdict.text)
    return 0 if verdict.agrees else 1


def _record(args: argparse.Namespace, ranks: int, parent: Path) -> Path:
    from paceline._internal.loop.callbacks.check_recorder import REQUEST_VARIABLE

    name = f"{ranks} rank{'s' * (ranks > 1)}"
    print(f"Running {args.script} on {name}.", file=sys.stderr)
    folder = parent / str(ranks)
    folder.mkdir()
    given = [(setting, getattr(args, setting.name)) for setting in _PASSED_ON]
    flags = [f"--{setting.name}" + ("" if setting.switch else f"={value}") for setting, value in given if value]
    launch = [sys.executable, "-m", "paceline", "launch", f"--num_processes={ranks}", *flags]
    result = subprocess.run(
        [*launch, args.script, *args.script_args],
        env=os.environ | {REQUEST_VARIABLE: json.dumps({"folder": str(folder), "steps": args.steps})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        output = "\n".join(result.stdout.splitlines()[-_LINES_OF_A_FAILURE:])
        raise UsageError(f"The script failed on {name}, with exit code {result.returncode}:\n{output}")
    return folder
