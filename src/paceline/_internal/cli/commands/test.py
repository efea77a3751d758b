"""`paceline test`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, TextIO

from paceline._internal.cli.parser import add_flag, add_setting
from paceline._internal.cli.self_test.report import TITLES, Report, Result
from paceline._internal.core.errors import PacelineError, SettingError, UsageError, suggestion
from paceline._internal.core.settings import launching, nodes, training

_WORKER = "paceline._internal.cli.self_test.worker"
_OWN_SETTINGS = {"module": True, "no_python": False, "max_restarts": 0, "dry_run": False}
_STOPPED_BY_USER = (129, 130, 131, 143)  # The exit codes after SIGHUP, SIGINT, SIGQUIT and SIGTERM.
_SECONDS_FOR_LAST_OUTPUT = 5


def register(subparsers: Any) -> None:
    summary = "Check the configured set-up against plain PyTorch, measure its bandwidth, and print a checklist."
    parser = subparsers.add_parser("test", help=summary, description=summary)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"Default: all of {', '.join(TITLES)}.")
    for setting in (launching.CONFIG_FILE, training.CPU, launching.NUM_PROCESSES, nodes.MACHINE_RANK):
        add_setting(parser, setting)
    add_flag(parser, "json", "Print the result as JSON, with versions and hardware.", action="store_true")
    add_flag(
        parser, "timeout", "The time limit of each check. Default: 300.", type=float, default=300, metavar="SECONDS"
    )
    parser.set_defaults(func=run)


def run(args: argparse.Namespace) -> int:
    from paceline._internal.runtime.environments.detect import detect_task

    report = Report([name for name in TITLES if name in (args.checks or TITLES)], args.json)
    task = detect_task()
    # A scheduler joins the output of its tasks, so only the first may print a report.
    is_quiet = task is not None and task.rank > 0
    try:
        code = _run_checks(args, report, is_quiet)
    except PacelineError as error:
        if args.json and not is_quiet:
            report.add_exit(f"the launcher raised {type(error).__name__}")
            print(report.conclusion())
        raise
    if not is_quiet:
        print(report.conclusion())
    return code if code in _STOPPED_BY_USER else int(not report.passed)


def _run_checks(args: argparse.Namespace, report: Report, is_quiet: bool) -> int:
    """Launch the checks, and after a crash those that are left. Returns the last exit code."""
    from paceline._internal.launch.dry_run import describe_layout
    from paceline._internal.launch.planning import plan_job
    from paceline._internal.launch.run import run_job

    for name in set(args.checks) - TITLES.keys():
        raise SettingError(f"There is no check {name}.{suggestion(name, TITLES)} Choose from {', '.join(TITLES)}.")
    if not 0 < args.timeout < 1e6:
        raise SettingError("--timeout must be a number of seconds above 0, and below a million.")
    while True:
        names = [name for name in report.remaining if name in TITLES]
        job = plan_job(vars(args) | _OWN_SETTINGS, _WORKER, [str(args.timeout), *names])
        if job.is_remote:
            raise UsageError("The config file sends jobs to a TPU pod or to SageMaker. Run `paceline test` there.")
        for setting in (launching.LOG_DIR, launching.TEE):
            job.override(setting, None, "set by paceline test")
        if not (report.has_started or is_quiet or args.json):
            print(f"Ranks: {describe_layout(job)}.")
        with tempfile.TemporaryDirectory(prefix="paceline-") as folder, _reading_results(report, is_quiet):
            if not job.started_by:
                job.environment["TMPDIR"] = folder  # So that a rank that dies leaves nothing either.
            code = run_job(job, may_replace_process=False)
        cause = "a signal stopped the job" if code in _STOPPED_BY_USER else "a rank crashed or ran out of time"
        line = report.add_exit(f"{cause} (exit code {code})") if code else None
        if line and not is_quiet:
            print(line)
        # Launchers on several nodes cannot agree to start again.
        is_only_launcher = job.rendezvous.max_nodes == 1 and not job.started_by
        has_advanced = report.has_started and 0 < len(report.remaining) < len(names)
        if code in _STOPPED_BY_USER or not (is_only_launcher and has_advanced):
            return code


@contextlib.contextmanager
def _reading_results(report: Report, is_quiet: bool) -> Iterator[None]:
    """Take results from all that is written to standard output. The rest, such as NCCL's log, goes to stderr."""

    def read(pipe: TextIO) -> None:
        with pipe:
            for line in pipe:
                if (result := Result.found_in(line)) is None:
                    sys.stderr.write(line)
                elif (text := report.add(result)) and not is_quiet:
                    with contextlib.suppress(BrokenPipeError):
                        os.write(stdout, f"{text}\n".encode())

    sys.stdout.flush()
    stdout, (read_end, write_end) = os.dup(1), os.pipe()
    reader = threading.Thread(target=read, args=[os.fdopen(read_end, errors="replace")], daemon=True)
    reader.start()
    os.dup2(write_end, 1)
    os.close(write_end)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        reader.join(_SECONDS_FOR_LAST_OUTPUT)
        os.close(stdout)
