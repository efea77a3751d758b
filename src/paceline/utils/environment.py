"""Environment variables, and the cores that a process runs on."""

from paceline._internal.core.environment import clear_environment, patch_environment, purge_accelerate_environment
from paceline._internal.core.variables import (
    convert_dict_to_env_variables,
    get_int_from_env,
    parse_choice_from_env,
    parse_flag_from_env,
    str_to_bool,
)
from paceline._internal.precision.fp8.torchao_backend import check_cuda_fp8_capability
from paceline._internal.runtime.affinity import override_numa_affinity, set_numa_affinity
from paceline._internal.runtime.machine import (
    CPUInformation,
    are_libraries_initialized,
    get_cpu_distributed_information,
    get_current_device_type,
    get_distributed_backend,
    get_torch_accelerator_backend,
    is_xccl_available,
)
from paceline._internal.runtime.nvidia_smi import check_cuda_p2p_ib_support, get_driver_version, get_gpu_info

__all__ = [
    "CPUInformation",
    "are_libraries_initialized",
    "check_cuda_fp8_capability",
    "check_cuda_p2p_ib_support",
    "clear_environment",
    "convert_dict_to_env_variables",
    "get_cpu_distributed_information",
    "get_current_device_type",
    "get_distributed_backend",
    "get_driver_version",
    "get_gpu_info",
    "get_int_from_env",
    "get_torch_accelerator_backend",
    "is_xccl_available",
    "override_numa_affinity",
    "parse_choice_from_env",
    "parse_flag_from_env",
    "patch_environment",
    "purge_accelerate_environment",
    "set_numa_affinity",
    "str_to_bool",
]
