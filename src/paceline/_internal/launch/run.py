"""Running a job to its end."""

from __future__ import annotations

import os
import sys

from paceline._internal.core.settings.launching import LOG_DIR, MAX_RESTARTS, TEE
from paceline._internal.launch.hardware import load_torch
from paceline._internal.launch.job import Job
from paceline._internal.launch.tpu.pod import launch_on_pod


def submit_job(job: Job, script: str, arguments: list[str]) -> int:
    """Run a remote job, or under `--dry_run` print the request. Returns the exit code."""
    for note in job.notes:
        job.tell(note)
    if not job.is_for_sagemaker:
        return launch_on_pod(job, script, arguments)
    from paceline._internal.launch.sagemaker.submit import submit

    return submit(job, script, arguments)


def run_job(job: Job, may_replace_process: bool) -> int:
    """Returns the job's exit code."""
    for note in job.notes:
        job.tell(note)
    needs_supervisor = not job.is_single_process or job[MAX_RESTARTS].value or job[LOG_DIR].value or job[TEE].value
    if not needs_supervisor and may_replace_process and os.name == "posix":
        # One process needs no supervisor, and so no wait for torch to load.
        sys.stdout.flush()
        os.execve(job.command[0], job.command, os.environ | job.environment)
    load_torch()
    from paceline._internal.launch.agent import Agent

    ending = Agent(job).supervise()
    if ending.summary:
        print(f"paceline: {ending.summary}", file=sys.stderr)
    return ending.code
