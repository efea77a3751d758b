"""What a SageMaker training job tells its processes."""

from __future__ import annotations

import json
import os
from pathlib import Path

from paceline._internal.core.errors import SettingError

_SIGNS_OF_A_JOB = ("SM_MODEL_DIR", "SM_TRAINING_ENV", "TRAINING_JOB_ARN")


def model_dir() -> str | None:
    """The folder that SageMaker uploads as the job's model. None outside a job."""
    if not any(os.environ.get(name) for name in _SIGNS_OF_A_JOB):
        return None
    return os.environ.get("SM_MODEL_DIR") or "/opt/ml/model"


def instances() -> tuple[list[str], int] | None:
    """The job's hosts, and this one's position among them. None outside a job."""
    listing, own = os.environ.get("SM_HOSTS"), os.environ.get("SM_CURRENT_HOST")
    if not listing or not own:
        return None
    try:
        hosts = json.loads(listing)
    except (ValueError, RecursionError):
        hosts = None
    if not isinstance(hosts, list) or own not in hosts:
        raise SettingError(
            f"SM_HOSTS is {listing!r}, but it must be a JSON list that holds SM_CURRENT_HOST, {own!r}. "
            "Outside a SageMaker job, unset both."
        )
    return hosts, hosts.index(own)


def loss_warning(destination: object) -> str | None:
    """What to tell a user who saves a model there, if it would vanish with the instance."""
    kept = model_dir()
    if kept is None or not isinstance(destination, (str, os.PathLike)) or "://" in str(destination):
        return None
    uploaded = [kept, os.environ.get("SM_OUTPUT_DATA_DIR"), os.environ.get("PACELINE_SYNCED_FOLDER")]
    if any(folder and Path(destination).resolve().is_relative_to(Path(folder).resolve()) for folder in uploaded):
        return None
    return (
        f"SageMaker does not upload {os.fspath(destination)}, so this model is lost when the job ends. "
        f"Save the final model in accelerator.model_dir ({kept})."
    )
