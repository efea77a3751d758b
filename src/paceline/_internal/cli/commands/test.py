"""`paceline test`."""

from __future__ import annotations

import argparse
from typing import Any

from paceline._internal.core.errors import UsageError
from paceline._internal.core.settings import launching, machines, training


def register(subparsers: Any) -> None:
    summary = "Run collectives, a sharded loader and training steps on the configured set-up, and print a checklist."
    parser = subparsers.add_parser("test", help=summary, description=summary)
    for setting in (launching.CONFIG_FILE, training.CPU, launching.NUM_PROCESSES, machines.MACHINE_RANK):
        kind: dict[str, Any] = {"action": "store_true"} if setting.switch else {"metavar": "VALUE"}
        flags = dict.fromkeys([f"--{setting.name}", f"--{setting.name.replace('_', '-')}"])
        parser.add_argument(*flags, default=None, help=setting.help, **kind)
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from paceline._internal.launch.dry_run import describe_layout
    from paceline._internal.launch.job import plan_job
    from paceline._internal.launch.remote import runs_elsewhere
    from paceline._internal.launch.run import run_job

    job = plan_job(
        vars(args) | {"module": True, "no_python": False, "max_restarts": 0}, "paceline._internal.cli.self_test", []
    )
    if runs_elsewhere(job):
        raise UsageError("The config file sends jobs to a TPU pod or to SageMaker. Run `paceline test` there.")
    print(f"Processes: {describe_layout(job)}.", flush=True)
    return run_job(job, may_replace_process=True)
