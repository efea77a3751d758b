"""Choosing among AWS's Deep Learning Containers."""

from __future__ import annotations

import re

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import Resolved, conflict, platforms
from paceline._internal.launch.job import Job

_REGISTRY = "763104351884"
# Other regions have registries of their own.
_REGIONS = frozenset(
    {"us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "sa-east-1"}
    | {"eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3"}
    | {"ap-northeast-1", "ap-northeast-2", "ap-south-1", "ap-southeast-1", "ap-southeast-2"}
)
# AWS builds each release of torch for one Python.
_PYTHON_OF_TORCH = {"2.9": "py312", "2.10": "py313"}
# The images with transformers are known by their long tags only, which also name the system.
_SYSTEM_OF_TRANSFORMERS_IMAGE = {"2.9.0": "cu130-ubuntu22.04"}


def choose_image(job: Job, region: str, instance_type: str) -> str:
    if (chosen := job[platforms.IMAGE_URI].value) is not None:
        return chosen
    torch = job[platforms.PYTORCH_VERSION]
    if [int(part) for part in re.findall(r"\d+", torch.value)] < [2, 9]:
        raise SettingError(
            f"{torch} is too old: Paceline needs torch 2.9. Remove pytorch_version, py_version and "
            "transformers_version, or set image_uri."
        )
    python = _choose_python(torch, job[platforms.PY_VERSION])
    if region not in _REGIONS or instance_type.startswith("ml.trn"):
        raise SettingError(f"Paceline knows no image of AWS's for {instance_type} in {region}. Set image_uri.")
    registry = f"{_REGISTRY}.dkr.ecr.{region}.amazonaws.com"
    transformers = job[platforms.TRANSFORMERS_VERSION]
    if transformers.value is None:
        processor = "gpu" if instance_type.startswith(("ml.g", "ml.p")) else "cpu"
        return f"{registry}/pytorch-training:{torch.value}-{processor}-{python}"
    system = _SYSTEM_OF_TRANSFORMERS_IMAGE.get(torch.value)
    if system is None or transformers.value.startswith("4."):
        raise SettingError(
            f"Paceline knows no image with {transformers} and torch {torch.value}. Set image_uri, or remove "
            "transformers_version and list transformers in a requirements.txt beside the script."
        )
    tag = f"{torch.value}-transformers{transformers.value}-gpu-{python}-{system}"
    return f"{registry}/huggingface-pytorch-training:{tag}"


def _choose_python(torch: Resolved[str], python: Resolved[str]) -> str:
    known = _PYTHON_OF_TORCH.get(".".join(torch.value.split(".")[:2]))
    if not python.is_given:
        if known is None:
            raise SettingError(f"Paceline knows no image of AWS's for {torch}. Set py_version too, or image_uri.")
        return known
    if not re.fullmatch(r"py3\d\d", python.value):
        raise SettingError(f"{python} is no Python that Paceline runs on. Remove it.")
    if known not in (None, python.value):
        raise conflict(python, torch, f"AWS builds that image with {known} only. Remove py_version.")
    return python.value
