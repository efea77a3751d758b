"""The parts of a CreateTrainingJob request that `additional_args` and the two tables give."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline._internal.core.errors import SettingError, suggestion
from paceline._internal.core.settings import Resolved
from paceline._internal.core.settings.parsers import boolean, choice, integer, text

Request = dict[str, Any]
_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def _s3_uri(value: Any) -> str:
    if not re.fullmatch(r"s3://[^/\s]+(/.*)?", text(value)):
        raise ValueError("an address such as s3://bucket/folder")
    return text(value).rstrip("/")


def _texts(value: Any) -> list[str]:
    return [text(item) for item in (value if isinstance(value, list) else [value])]


def _pairs(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("a section of names and values")
    return {name: _as_written(item) for name, item in value.items()}


def _as_written(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "", True: "true", False: "false"}[value]
    return value if isinstance(value, str) else text(value)


def _environment(value: Any) -> dict[str, str]:
    if any(name.upper() in _CREDENTIAL_VARIABLES for name in _pairs(value)):
        raise ValueError("free of AWS credentials: the job gets its own through its role")
    return _pairs(value)


def _tags(value: Any) -> list[dict[str, str]]:
    if isinstance(value, list):
        return [{field.capitalize(): item for field, item in _pairs(tag).items()} for tag in value]
    return [{"Key": name, "Value": item} for name, item in _pairs(value).items()]


# The names are those of the SageMaker SDK's estimator, to which Accelerate hands them.
_FIELDS: dict[str, tuple[Callable[[Any], Any], str | None]] = {
    "checkpoint_local_path": (text, "CheckpointConfig.LocalPath"),
    "checkpoint_s3_uri": (_s3_uri, "CheckpointConfig.S3Uri"),
    "code_location": (_s3_uri, None),
    "enable_network_isolation": (boolean, "EnableNetworkIsolation"),
    "encrypt_inter_container_traffic": (boolean, "EnableInterContainerTrafficEncryption"),
    "environment": (_environment, "Environment"),
    "input_mode": (choice("File", "FastFile", "Pipe"), "AlgorithmSpecification.TrainingInputMode"),
    "keep_alive_period_in_seconds": (integer(0), "ResourceConfig.KeepAlivePeriodInSeconds"),
    "max_retry_attempts": (integer(1), "RetryStrategy.MaximumRetryAttempts"),
    "max_run": (integer(1), "StoppingCondition.MaxRuntimeInSeconds"),
    "max_wait": (integer(1), "StoppingCondition.MaxWaitTimeInSeconds"),
    "output_kms_key": (text, "OutputDataConfig.KmsKeyId"),
    "output_path": (_s3_uri, "OutputDataConfig.S3OutputPath"),
    "security_group_ids": (_texts, "VpcConfig.SecurityGroupIds"),
    "subnets": (_texts, "VpcConfig.Subnets"),
    "tags": (_tags, "Tags"),
    "use_spot_instances": (boolean, "EnableManagedSpotTraining"),
    "volume_kms_key": (text, "ResourceConfig.VolumeKmsKeyId"),
    "volume_size": (integer(1), "ResourceConfig.VolumeSizeInGB"),
}


def read_options(given: Resolved[dict[str, Any]]) -> dict[str, Any]:
    """Errors do not show the values, which may hold tokens."""
    options = {}
    for name, value in given.value.items():
        if name not in _FIELDS:
            hint = suggestion(str(name), _FIELDS) or f" It takes {', '.join(_FIELDS)}."
            raise SettingError(f"additional_args ({given.source}) has no option {name}.{hint}")
        try:
            if value is not None:
                options[name] = _FIELDS[name][0](value)
        except ValueError as error:
            raise SettingError(f"additional_args.{name} ({given.source}) must be {error}.") from None
    if options.pop("enable_network_isolation", False):
        raise SettingError("With enable_network_isolation the job cannot download its code. Use subnets instead.")
    return options


def apply_options(options: dict[str, Any], request: Request) -> None:
    for name, value in options.items():
        if (path := _FIELDS[name][1]) is not None:
            section, _, field = path.rpartition(".")
            (request.setdefault(section, {}) if section else request)[field] = value


def read_channels(file: Resolved[str | None]) -> list[Request]:
    channels = []
    for name, location in _read_table(file, ("channel_name", "data_location")):
        if not location.startswith("s3://"):
            raise SettingError(f"The channel {name} in {file.value} is at {location}. Upload it, and write s3://...")
        source = {"S3DataType": "S3Prefix", "S3Uri": location, "S3DataDistributionType": "FullyReplicated"}
        channels.append({"ChannelName": name, "DataSource": {"S3DataSource": source}})
    return channels


def read_metrics(file: Resolved[str | None]) -> list[Request]:
    return [{"Name": name, "Regex": regex} for name, regex in _read_table(file, ("metric_name", "metric_regex"))]


def _read_table(file: Resolved[str | None], header: tuple[str, str]) -> list[tuple[str, str]]:
    if file.value is None:
        return []
    try:
        lines = Path(file.value).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SettingError(f"Cannot read {file}: {error}. Name a text file on this computer.") from None
    rows: dict[str, str] = {}
    for number, line in enumerate(lines, start=1):
        name, _, value = (part.strip() for part in line.partition("\t"))
        if not line.strip() or (name, value) == header:
            continue
        if not name or not value:
            raise SettingError(f"{file.value}, line {number}: expected {header[0]}, a tab, and {header[1]}.")
        if name in rows:
            raise SettingError(f"{file.value}, line {number}: {name} is there twice. Keep one of them.")
        rows[name] = value
    return list(rows.items())
