"""Writing a CreateTrainingJob request. Nothing here uses the network."""

from __future__ import annotations

import json
import re
import secrets
import time
from dataclasses import dataclass
from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import Resolved, nodes, platforms
from paceline._internal.launch.job import Job
from paceline._internal.launch.sagemaker import entry
from paceline._internal.launch.sagemaker.archive import ENTRY_POINT
from paceline._internal.launch.sagemaker.images import choose_image
from paceline._internal.launch.sagemaker.options import (
    Request,
    apply_options,
    read_channels,
    read_metrics,
    read_options,
)

# A hyperparameter holds 2,500 characters, and quoting can double a piece. The toolkit copies all of them into one
# environment variable, which Linux limits to 128 KiB.
_PIECE, _MOST_PIECES = 1200, 40
_DAY = 24 * 60 * 60


@dataclass(frozen=True)
class Submission:
    """Attributes:
    code_uri: Where the archive goes.
    own_bucket: The account's default bucket, if the request uses it.
    """

    request: Request
    code_uri: str
    own_bucket: str | None


def required(setting: Resolved[str | None]) -> str:
    if setting.value is None:
        raise SettingError(f"A SageMaker job needs {setting.setting.name} in the config file. {setting.setting.help}")
    return setting.value


def account_of(role_arn: str) -> str:
    match = re.match(r"arn:aws[a-z-]*:iam::(\d{12}):role/.", role_arn)
    if match is None:
        raise SettingError(f"{role_arn} is no role's ARN. Write arn:aws:iam::ACCOUNT:role/NAME, or just the name.")
    return match[1]


def write_request(job: Job, region: str, role_arn: str, command: dict[str, Any]) -> Submission:
    """`command` is what `entry` runs."""
    instance_type, count = required(job[platforms.EC2_INSTANCE_TYPE]), job[nodes.NUM_MACHINES]
    if not isinstance(count.value, int):
        raise SettingError(f"{count} is a range, but a SageMaker job has a fixed number of instances.")
    options, name = read_options(job[platforms.ADDITIONAL_ARGS]), _job_name(job[platforms.BASE_JOB_NAME])
    own_bucket = None if "output_path" in options else f"sagemaker-{region}-{account_of(role_arn)}"
    home = options.get("output_path", f"s3://{own_bucket}")
    code_uri = f"{options.get('code_location', home)}/{name}/source/sourcedir.tar.gz"
    request: Request = {
        "TrainingJobName": name,
        "RoleArn": role_arn,
        "AlgorithmSpecification": {
            "TrainingImage": choose_image(job, region, instance_type),
            "TrainingInputMode": "File",
        },
        "ResourceConfig": {"InstanceType": instance_type, "InstanceCount": count.value, "VolumeSizeInGB": 30},
        "StoppingCondition": {"MaxRuntimeInSeconds": _DAY},
        "OutputDataConfig": {"S3OutputPath": home},
    }
    if channels := read_channels(job[platforms.SAGEMAKER_INPUTS_FILE]):
        request["InputDataConfig"] = channels
    if metrics := read_metrics(job[platforms.SAGEMAKER_METRICS_FILE]):
        request["AlgorithmSpecification"]["MetricDefinitions"] = metrics
    apply_options(options, request)
    _complete_spot_training(request, f"{home}/{name}/checkpoints")
    if synced := request.get("CheckpointConfig"):
        command = command | {"variables": command["variables"] | {"PACELINE_SYNCED_FOLDER": synced["LocalPath"]}}
    parameters = {
        "sagemaker_program": ENTRY_POINT,
        "sagemaker_submit_directory": code_uri,
        "sagemaker_job_name": name,
        "sagemaker_region": region,
    }
    request["HyperParameters"] = {key: json.dumps(value) for key, value in (parameters | _pieces(command)).items()}
    return Submission(request, code_uri, own_bucket)


def _job_name(base: Resolved[str]) -> str:
    if not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9-]*", base.value):
        raise SettingError(f"{base} cannot start a job's name. Use letters, digits and hyphens.")
    ending = f"-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    return base.value[: 63 - len(ending)] + ending


def _complete_spot_training(request: Request, checkpoint_uri: str) -> None:
    limits, is_spot = request["StoppingCondition"], request.get("EnableManagedSpotTraining")
    if is_spot:
        if limits.setdefault("MaxWaitTimeInSeconds", 2 * limits["MaxRuntimeInSeconds"]) < limits["MaxRuntimeInSeconds"]:
            raise SettingError(
                f"max_wait counts the run too, so it must be at least max_run, {limits['MaxRuntimeInSeconds']} seconds."
            )
    elif "MaxWaitTimeInSeconds" in limits:
        raise SettingError("max_wait is for spot instances. Add use_spot_instances: true, or remove it.")
    if is_spot or "CheckpointConfig" in request:
        defaults = {"S3Uri": checkpoint_uri, "LocalPath": "/opt/ml/checkpoints"}
        request["CheckpointConfig"] = defaults | request.get("CheckpointConfig", {})


def _pieces(command: dict[str, Any]) -> dict[str, str]:
    whole = json.dumps(command)
    if len(whole) > _PIECE * _MOST_PIECES:
        raise SettingError(
            f"The script's arguments and the settings take {len(whole)} characters, and a SageMaker job can carry "
            f"{_PIECE * _MOST_PIECES}. Put long values in a file beside the script."
        )
    starts = range(0, len(whole), _PIECE)
    return {f"{entry.COMMAND_KEY}{index:02}": whole[start : start + _PIECE] for index, start in enumerate(starts)}


def check_limits(value: Any, shape: Any, path: str = "") -> None:
    """botocore leaves maximum sizes, patterns and choices to the service, which sees them only after the upload."""
    limits = shape.metadata
    size = len(value) if isinstance(value, (str, list, dict)) else value
    if "max" in limits and size > limits["max"]:
        raise SettingError(f"{path} of the request has size {size}, and SageMaker allows {limits['max']}. Reduce it.")
    if shape.type_name == "structure":
        for name, item in value.items():
            check_limits(item, shape.members[name], f"{path}.{name}".lstrip("."))
    elif shape.type_name == "list":
        for index, item in enumerate(value):
            check_limits(item, shape.member, f"{path}[{index}]")
    elif shape.type_name == "map":
        for name, item in value.items():
            check_limits(name, shape.key, f"The name {name!r} in {path}")
            check_limits(item, shape.value, f"{path}.{name}")
    elif "pattern" in limits and "\\p" not in limits["pattern"] and not re.fullmatch(limits["pattern"], value):
        raise SettingError(f"{path} of the request must match {limits['pattern']}. Change it in the config file.")
