"""`paceline launch` with `compute_environment: AMAZON_SAGEMAKER`."""

from __future__ import annotations

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import conflict, deepspeed, platforms
from paceline._internal.core.settings import launching as launch
from paceline._internal.launch.job import Job
from paceline._internal.launch.remote_settings import forward_settings
from paceline._internal.launch.sagemaker import archive, entry
from paceline._internal.launch.sagemaker.client import Aws, ServiceError, validate
from paceline._internal.launch.sagemaker.job_monitor import follow
from paceline._internal.launch.sagemaker.options import Request
from paceline._internal.launch.sagemaker.request import required, write_request

_SHORTEST_SECRET = 16  # AWS's have 40 characters or more. A stand-in for an emulator may be an everyday word.


def submit(job: Job, script: str, arguments: list[str]) -> int:
    """Returns 0 if the job completes."""
    files, command = _gather(job, Path(script), arguments)
    role = required(job[platforms.IAM_ROLE_NAME])
    aws = Aws(job[platforms.PROFILE].value, job[platforms.REGION].value)
    submission = write_request(job, aws.region, aws.role_arn(role), command)
    request = submission.request
    validate(request)
    is_dry = job[launch.DRY_RUN].value
    known = [os.environ.get("AWS_SECRET_ACCESS_KEY", ""), os.environ.get("AWS_SESSION_TOKEN", "")]
    secrets = [each for each in known + ([] if is_dry else aws.secrets()) if len(each) >= _SHORTEST_SECRET]
    _refuse_secrets(secrets, command, request)
    if is_dry:
        print(json.dumps(request, indent=2))
        return 0
    with tempfile.TemporaryFile() as packed:
        archive.pack(files, secrets, packed)
        job.tell(f"uploading {len(files)} files and Paceline ({packed.tell() / 1e6:.1f} MB) to {submission.code_uri}")
        packed.seek(0)
        aws.upload(submission, packed)
    return _run(job, aws, request)


def _gather(job: Job, script: Path, arguments: list[str]) -> tuple[dict[str, Path], dict[str, Any]]:
    """The files to pack, and the command that runs among them."""
    for setting in (platforms.TPU, platforms.TPU_USE_CLUSTER):
        if job[setting].value:
            raise conflict(job[setting], job[launch.COMPUTE_ENVIRONMENT], "SageMaker has no TPUs.")
    is_module = job[launch.MODULE].value
    if not is_module and not script.is_file():
        raise SettingError(f"There is no script {script} in {os.getcwd()}. Check the path, or pass -m for a module.")
    notes: list[str] = []
    files = archive.choose_files(Path() if is_module else script.parent, notes)
    for note in notes:
        job.tell(note)
    if not is_module and script.name not in files:
        raise SettingError(f"{script} has a name that is left out of the archive. Rename it.")
    variables, flags = forward_settings(job, without=[platforms.MAIN_TRAINING_FUNCTION])
    config = job[deepspeed.CONFIG_FILE]
    if config.value not in (None, "none") and config.setting.env:
        if not os.path.isfile(str(config.value)):
            raise SettingError(f"{config} is no file on this computer. Check the path.")
        variables[config.setting.env] = f"{entry.LIBRARY_FOLDER}/deepspeed.json"
        files[variables[config.setting.env]] = Path(str(config.value))
    target = str(script) if is_module else f"./{script.name}"
    return files, {"variables": variables, "words": [*flags, target, *arguments]}


def _refuse_secrets(secrets: Iterable[str], *parts: object) -> None:
    if any(secret in json.dumps(parts) for secret in secrets):
        raise SettingError(
            "The script's arguments or additional_args hold the AWS secret that is in use. Remove it: the job gets "
            "its own credentials through its role."
        )


def _run(job: Job, aws: Aws, request: Request) -> int:
    name = request["TrainingJobName"]
    stop = ["aws", "sagemaker", "stop-training-job", "--training-job-name", name, "--region", aws.region]
    stop += ["--profile", aws.profile] if aws.profile else []
    advice = f"The job {name} may still be running, and is billed until it ends. To stop it: {shlex.join(stop)}"
    is_created = False
    try:
        aws.create_job(request)
        is_created = True
        job.tell(f"started the job {name} in {aws.region}")
        ended = follow(aws, name, request["ResourceConfig"]["InstanceCount"], job.tell)
    except KeyboardInterrupt:
        print(f"\npaceline: {advice}", file=sys.stderr)
        return 130
    except ServiceError as error:
        if is_created or not error.code:
            raise ServiceError(f"{error} {advice}", error.code) from None
        raise
    model = ended.get("ModelArtifacts", {}).get("S3ModelArtifacts")
    if ended["TrainingJobStatus"] == "Completed":
        print(f"The model is at {model}")
        return 0
    reason = ended.get("FailureReason") or ended.get("SecondaryStatus")
    print(f"paceline: the job {name} has {ended['TrainingJobStatus'].lower()}: {reason}", file=sys.stderr)
    return 1
