"""Questions about this node's devices and packages."""

from __future__ import annotations

import functools
import os

import torch

from paceline._internal.core.packages import is_installed, is_torch_version, require
from paceline._internal.runtime.devices import accelerator_type, is_device_available, supports_bf16

__all__ = [
    "is_aim_available",
    "is_bf16_available",
    "is_bnb_available",
    "is_boto3_available",
    "is_clearml_available",
    "is_comet_ml_available",
    "is_cuda_available",
    "is_datasets_available",
    "is_deepspeed_available",
    "is_dvclive_available",
    "is_fp8_available",
    "is_hpu_available",
    "is_mlflow_available",
    "is_mlu_available",
    "is_mps_available",
    "is_musa_available",
    "is_npu_available",
    "is_pandas_available",
    "is_peft_available",
    "is_rich_available",
    "is_swanlab_available",
    "is_tensorboard_available",
    "is_timm_available",
    "is_torch_xla_available",
    "is_torchao_available",
    "is_torchdata_available",
    "is_torchvision_available",
    "is_trackio_available",
    "is_transformer_engine_available",
    "is_transformers_available",
    "is_wandb_available",
    "is_xpu_available",
]

is_aim_available = functools.partial(is_installed, "aim")
is_bnb_available = functools.partial(is_installed, "bitsandbytes")
is_boto3_available = functools.partial(is_installed, "boto3")
is_clearml_available = functools.partial(is_installed, "clearml")
is_comet_ml_available = functools.partial(is_installed, "comet_ml")
is_datasets_available = functools.partial(is_installed, "datasets")
is_deepspeed_available = functools.partial(is_installed, "deepspeed")
is_dvclive_available = functools.partial(is_installed, "dvclive")
is_mlflow_available = functools.partial(is_installed, "mlflow")
is_pandas_available = functools.partial(is_installed, "pandas")
is_peft_available = functools.partial(is_installed, "peft")
is_rich_available = functools.partial(is_installed, "rich")
is_swanlab_available = functools.partial(is_installed, "swanlab")
is_tensorboard_available = functools.partial(is_installed, "tensorboard")
is_timm_available = functools.partial(is_installed, "timm")
is_torchao_available = functools.partial(is_installed, "torchao")
is_torchdata_available = functools.partial(is_installed, "torchdata")
is_torchvision_available = functools.partial(is_installed, "torchvision")
is_trackio_available = functools.partial(is_installed, "trackio")
is_transformer_engine_available = functools.partial(is_installed, "transformer_engine")
is_transformers_available = functools.partial(is_installed, "transformers")
is_wandb_available = functools.partial(is_installed, "wandb")


def _has_device(device_type: str, check_device: bool = False) -> bool:
    """Whether there is a device of this type.

    Args:
        check_device: Has no effect, because the device itself is always checked.
    """
    return is_device_available(device_type)


is_cuda_available = functools.partial(_has_device, "cuda")
is_hpu_available = functools.partial(_has_device, "hpu")
is_mlu_available = functools.partial(_has_device, "mlu")
is_musa_available = functools.partial(_has_device, "musa")
is_npu_available = functools.partial(_has_device, "npu")
is_xpu_available = functools.partial(_has_device, "xpu")


def is_mps_available(min_version: str = "1.12") -> bool:
    """Whether there is an Apple GPU.

    Args:
        min_version: The oldest version of torch for which the answer can be true.
    """
    return is_device_available("mps") and is_torch_version(">=", min_version)


def is_torch_xla_available(check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
    """Whether torch-xla is installed.

    Args:
        check_is_tpu: Also require that its runtime is a TPU.
        check_is_gpu: Also require that its runtime is a GPU.
    """
    if not is_installed("torch_xla") or os.environ.get("USE_TORCH_XLA", "1").lower() in ("0", "false", "no"):
        return False
    if not (check_is_tpu or check_is_gpu):
        return True
    runtime = require("torch_xla.runtime", "XLA").device_type()
    return runtime in (("TPU",) if check_is_tpu else ("GPU", "CUDA"))


def is_bf16_available(ignore_tpu: bool = False) -> bool:
    """Whether this node's best device computes in bfloat16.

    Args:
        ignore_tpu: Answer False on a TPU.
    """
    if is_torch_xla_available(check_is_tpu=True):
        return not ignore_tpu
    return supports_bf16(torch.device(accelerator_type() or "cpu"))


def is_fp8_available() -> bool:
    """Whether a library for FP8 training is installed."""
    return is_installed("torchao") or is_installed("transformer_engine")
