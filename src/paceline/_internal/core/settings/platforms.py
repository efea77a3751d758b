"""Settings of TPUs and SageMaker, and the flags of Accelerate's that are refused."""

from __future__ import annotations

import re
from typing import Any

from paceline._internal.core.settings.parsers import boolean, text
from paceline._internal.core.settings.setting import Setting

TOPIC = "TPUs"
NO_MEGATRON = (
    "Paceline does not drive Megatron-LM. For tensor, pipeline, expert, context and data parallelism use "
    "ParallelismConfig, or the --parallelism_config_* flags."
)
NO_MODEL_PARALLEL = "Paceline does not drive SageMaker's model-parallel library. Write distributed_type: FSDP."
NO_DOWNCAST = "torch-xla has given up casting every tensor. Use --mixed_precision bf16, or model.to(torch.bfloat16)."
NO_INSTANCE_GROUPS = "torch-xla has given up Compute Engine instance groups. Name a TPU VM with --tpu_name."

# A flag is refused if it starts with one of these.
REFUSED_FLAGS = {
    "--vm": NO_INSTANCE_GROUPS,
    "--downcast_bf16": NO_DOWNCAST,
    "--aws_": "Other users can read a command line. Give SageMaker's keys in a profile or in AWS's own variables.",
    **dict.fromkeys(("--use_megatron_lm", "--megatron_lm_"), NO_MEGATRON),
    **dict.fromkeys(("--ipex", "--use_xpu", "--mpirun_ccl"), "torch has Intel's extensions built in. Leave it out."),
    "--use_mps_device": "MPS is used wherever it is found. Leave it out.",
    "--fp16": "Write --mixed_precision fp16.",
}


def _lines(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, (list, dict)) for item in items):
        raise ValueError("a list of texts")
    return [str(item) for item in items if item not in (None, "")]


def _assignments(value: Any) -> list[str]:
    if not all(re.match(r"[A-Za-z_]\w*=", item, re.ASCII) for item in _lines(value)):
        raise ValueError("NAME=value, or a list of such")
    return _lines(value)


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a section of keys and values")
    return value


def _file_key(name: str, help: str) -> Setting[str | None]:
    return Setting(name, text, None, help, flag=False)


TPU = Setting("tpu", boolean, False, "Train through torch-xla.", TOPIC, env="PACELINE_USE_XLA", switch=True)
MAIN_TRAINING_FUNCTION: Setting[str | None] = Setting(
    "main_training_function", text, None, "On a TPU, import the script and call this function.", TOPIC
)
TPU_USE_CLUSTER = Setting(
    "tpu_use_cluster",
    boolean,
    False,
    "Launch on every worker of a pod, through gcloud.",
    TOPIC,
    switch=True,
    aliases=("--tpu_cluster",),
)
NO_TPU_CLUSTER = Setting("no_tpu_cluster", boolean, False, "Launch here, whatever the file says.", TOPIC, switch=True)
TPU_NAME: Setting[str | None] = Setting("tpu_name", text, None, "The pod's name.", TOPIC)
TPU_ZONE: Setting[str | None] = Setting("tpu_zone", text, None, "The pod's zone. Default: gcloud's.", TOPIC)
TPU_USE_SUDO = Setting("tpu_use_sudo", boolean, False, "Run as root on the pod.", TOPIC, switch=True)
TPU_ENV: Setting[list[str]] = Setting(
    "tpu_env", _assignments, [], "NAME=value for the pod's workers. May be repeated.", TOPIC, aliases=("--env",)
)
TPU_VM: Setting[list[str]] = Setting("tpu_vm", _lines, [], "Refused on a pod.", flag=False)
DOWNCAST_BF16 = Setting("downcast_bf16", boolean, False, "Refused on a TPU.", flag=False)
COMMANDS: Setting[list[str]] = Setting("commands", _lines, [], "What `paceline tpu-config` runs.", flag=False)
COMMAND_FILE = _file_key("command_file", "A shell script for `paceline tpu-config`.")

EC2_INSTANCE_TYPE = _file_key("ec2_instance_type", "Such as ml.g5.xlarge.")
IAM_ROLE_NAME = _file_key("iam_role_name", "The name or the ARN of the job's role.")
IMAGE_URI = _file_key("image_uri", "The job's image. Default: one of AWS's, chosen by the versions.")
PROFILE = _file_key("profile", "The AWS profile.")
REGION = _file_key("region", "The AWS region. Default: the profile's.")
BASE_JOB_NAME = Setting("base_job_name", text, "paceline", "Starts the job's name.", flag=False)
PYTORCH_VERSION = Setting("pytorch_version", text, "2.9.0", "Of AWS's image.", flag=False)
PY_VERSION = Setting("py_version", text, "py312", "Of AWS's image. It follows pytorch_version.", flag=False)
TRANSFORMERS_VERSION = _file_key("transformers_version", "Chooses AWS's image with transformers in it.")
SAGEMAKER_INPUTS_FILE = _file_key("sagemaker_inputs_file", "A table of input channels.")
SAGEMAKER_METRICS_FILE = _file_key("sagemaker_metrics_file", "A table of metric definitions.")
ADDITIONAL_ARGS: Setting[dict[str, Any]] = Setting("additional_args", _mapping, {}, "Options of the job.", flag=False)

# Their flags may be given several times.
REPEATABLE: tuple[Setting[Any], ...] = (TPU_ENV,)
