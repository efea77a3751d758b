"""Questions about this node's devices and packages."""

from __future__ import annotations

import functools
import os

import torch

from paceline._internal.core.packages import compare_versions, is_installed, is_torch_version, require
from paceline._internal.runtime.devices import accelerator_type, is_device_available, supports_bf16

__all__ = [
    "USE_TORCH_XLA",
    "is_4bit_bnb_available",
    "is_8bit_bnb_available",
    "is_aim_available",
    "is_amdsmi_available",
    "is_bf16_available",
    "is_bitsandbytes_multi_backend_available",
    "is_bnb_available",
    "is_boto3_available",
    "is_clearml_available",
    "is_comet_ml_available",
    "is_cuda_available",
    "is_datasets_available",
    "is_deepspeed_available",
    "is_dvclive_available",
    "is_fp8_available",
    "is_fp16_available",
    "is_habana_gaudi1",
    "is_hpu_available",
    "is_import_timer_available",
    "is_lomo_available",
    "is_matplotlib_available",
    "is_megatron_lm_available",
    "is_mlflow_available",
    "is_mlu_available",
    "is_mps_available",
    "is_musa_available",
    "is_neuron_available",
    "is_npu_available",
    "is_numpy_available",
    "is_pandas_available",
    "is_peft_available",
    "is_pynvml_available",
    "is_pytest_available",
    "is_rich_available",
    "is_rocm_available",
    "is_sagemaker_available",
    "is_schedulefree_available",
    "is_sdaa_available",
    "is_swanlab_available",
    "is_tensorboard_available",
    "is_timm_available",
    "is_torch_distributed_available",
    "is_torch_xla_available",
    "is_torchao_available",
    "is_torchdata_available",
    "is_torchdata_stateful_dataloader_available",
    "is_torchvision_available",
    "is_tqdm_available",
    "is_trackio_available",
    "is_transformer_engine_available",
    "is_transformer_engine_mxfp8_available",
    "is_transformers_available",
    "is_triton_available",
    "is_wandb_available",
    "is_xpu_available",
]

is_aim_available = functools.partial(is_installed, "aim")
is_amdsmi_available = functools.partial(is_installed, "amdsmi")
is_boto3_available = functools.partial(is_installed, "boto3")
is_clearml_available = functools.partial(is_installed, "clearml")
is_comet_ml_available = functools.partial(is_installed, "comet_ml")
is_datasets_available = functools.partial(is_installed, "datasets")
is_deepspeed_available = functools.partial(is_installed, "deepspeed")
is_dvclive_available = functools.partial(is_installed, "dvclive")
is_import_timer_available = functools.partial(is_installed, "import_timer")
is_lomo_available = functools.partial(is_installed, "lomo_optim")
is_matplotlib_available = functools.partial(is_installed, "matplotlib")
is_mlflow_available = functools.partial(is_installed, "mlflow")
is_pandas_available = functools.partial(is_installed, "pandas")
is_peft_available = functools.partial(is_installed, "peft")
is_pynvml_available = functools.partial(is_installed, "pynvml")
is_pytest_available = functools.partial(is_installed, "pytest")
is_rich_available = functools.partial(is_installed, "rich")
is_sagemaker_available = functools.partial(is_installed, "sagemaker")
is_schedulefree_available = functools.partial(is_installed, "schedulefree")
is_swanlab_available = functools.partial(is_installed, "swanlab")
is_tensorboard_available = functools.partial(is_installed, "tensorboard")
is_timm_available = functools.partial(is_installed, "timm")
is_torchao_available = functools.partial(is_installed, "torchao")
is_torchdata_available = functools.partial(is_installed, "torchdata")
is_torchvision_available = functools.partial(is_installed, "torchvision")
is_tqdm_available = functools.partial(is_installed, "tqdm")
is_trackio_available = functools.partial(is_installed, "trackio")
is_transformer_engine_available = functools.partial(is_installed, "transformer_engine")
is_transformers_available = functools.partial(is_installed, "transformers")
is_triton_available = functools.partial(is_installed, "triton")
is_wandb_available = functools.partial(is_installed, "wandb")


def _has_device(device_type: str, check_device: bool = False) -> bool:
    """Whether there is a device of this type.

    Args:
        check_device: Has no effect, because the device itself is always checked.
    """
    return is_device_available(device_type)


is_cuda_available = functools.partial(_has_device, "cuda")
is_mlu_available = functools.partial(_has_device, "mlu")
is_musa_available = functools.partial(_has_device, "musa")
is_neuron_available = functools.partial(_has_device, "neuron")
is_npu_available = functools.partial(_has_device, "npu")
is_sdaa_available = functools.partial(_has_device, "sdaa")
is_xpu_available = functools.partial(_has_device, "xpu")


def is_mps_available(min_version: str = "1.12") -> bool:
    """Whether there is an Apple GPU.

    Args:
        min_version: The oldest version of torch for which the answer can be true.
    """
    return is_device_available("mps") and is_torch_version(">=", min_version)


def _may_use_xla() -> bool:
    return os.environ.get("USE_TORCH_XLA", "1").lower() not in ("0", "false", "no")


USE_TORCH_XLA = _may_use_xla()


def is_torch_xla_available(check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
    """Whether torch-xla is installed.

    Args:
        check_is_tpu: Also require that its runtime is a TPU.
        check_is_gpu: Also require that its runtime is a GPU.
    """
    if not is_installed("torch_xla") or not _may_use_xla():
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


def is_fp16_available() -> bool:
    """Whether this node's device computes in float16. Only the first Gaudi does not."""
    return not is_habana_gaudi1()


def is_hpu_available(check_device: bool = False, init_hccl: bool = False) -> bool:
    """Whether there is a Gaudi.

    Args:
        check_device: Has no effect, because the device itself is always checked.
        init_hccl: If there is one, also register its backend for process groups.
    """
    if init_hccl and is_device_available("hpu"):
        require("habana_frameworks.torch.distributed.hccl", "A process group on Gaudi")
    return is_device_available("hpu")


def is_habana_gaudi1() -> bool:
    """Whether the accelerator is a Gaudi of the first generation."""
    return is_hpu_available() and torch.get_device_module("hpu").get_device_name() == "GAUDI"


def is_rocm_available() -> bool:
    """Whether there is an AMD GPU, which torch calls `cuda`."""
    return torch.version.hip is not None and is_device_available("cuda")


def is_torch_distributed_available() -> bool:
    """Whether this build of torch has `torch.distributed`."""
    return torch.distributed.is_available()


def is_megatron_lm_available() -> bool:
    """False even where Megatron-LM is installed, because Paceline cannot use it."""
    return False


def is_transformer_engine_mxfp8_available() -> bool:
    """Whether Transformer Engine is installed, and can use MXFP8 on this GPU."""
    if not (is_installed("transformer_engine") and is_device_available("cuda")):
        return False
    return bool(require("transformer_engine.pytorch.fp8", "MXFP8").check_mxfp8_support()[0])


def _has_package(package: str, min_version: str | None) -> bool:
    return is_installed(package) and (min_version is None or compare_versions(package, ">=", min_version))


def is_bnb_available(min_version: str | None = None) -> bool:
    """Whether bitsandbytes is installed.

    Args:
        min_version: The oldest version that counts.
    """
    return _has_package("bitsandbytes", min_version)


def is_numpy_available(min_version: str = "1.25.0") -> bool:
    """Whether NumPy is installed.

    Args:
        min_version: The oldest version that counts.
    """
    return _has_package("numpy", min_version)


def is_8bit_bnb_available() -> bool:
    """Whether bitsandbytes is installed, with 8-bit layers."""
    return is_bnb_available("0.37.2")


def is_4bit_bnb_available() -> bool:
    """Whether bitsandbytes is installed, with 4-bit layers."""
    return is_bnb_available("0.39.0")


def is_bitsandbytes_multi_backend_available() -> bool:
    """Whether bitsandbytes is installed, and runs on other devices than CUDA's."""
    return is_bnb_available() and "multi_backend" in getattr(require("bitsandbytes", "Quantisation"), "features", ())


def is_torchdata_stateful_dataloader_available() -> bool:
    """Whether torchdata is installed, with its `StatefulDataLoader`."""
    return _has_package("torchdata", "0.8.0")
