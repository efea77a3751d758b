"""Jobs that this machine only sends off."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paceline._internal.core.settings import platforms
from paceline._internal.core.settings.launching import COMPUTE_ENVIRONMENT

if TYPE_CHECKING:
    from paceline._internal.launch.job import Job


def runs_elsewhere(job: Job) -> bool:
    is_for_pod = job[platforms.TPU_USE_CLUSTER].value and not job[platforms.NO_TPU_CLUSTER].value
    return is_for_pod or _is_for_sagemaker(job)


def send_off(job: Job, script: str, arguments: list[str]) -> int:
    """Run the job there, or under `--dry_run` print the request. Returns the exit code."""
    for note in job.notes:
        job.tell(note)
    if _is_for_sagemaker(job):
        from paceline._internal.launch.sagemaker.submit import submit

        return submit(job, script, arguments)
    from paceline._internal.launch.tpu.pod import launch_on_pod

    return launch_on_pod(job, script, arguments)


def _is_for_sagemaker(job: Job) -> bool:
    return job[COMPUTE_ENVIRONMENT].value == "AMAZON_SAGEMAKER"
