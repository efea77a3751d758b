"""Unwrapping models, and waiting."""

from paceline._internal.checkpoint.plain_files import clean_state_dict_for_safetensors
from paceline._internal.checkpoint.serialization import TORCH_SAFE_GLOBALS
from paceline._internal.core.objects import convert_bytes, get_pretty_name, merge_dicts, recursive_getattr
from paceline._internal.runtime.distributed.world import wait_for_everyone
from paceline._internal.runtime.machine import check_os_kernel, get_free_port, is_port_in_use
from paceline._internal.strategies.model_queries import (
    get_model_tp_size,
    has_repeated_blocks,
    is_repeated_blocks,
    model_has_dtensor,
)
from paceline._internal.strategies.regional_compilation import compile_regions_deepspeed, compile_regions_fsdp2
from paceline._internal.strategies.unwrap import extract_model_from_parallel, is_compiled_module, is_peft_model

__all__ = [
    "TORCH_SAFE_GLOBALS",
    "check_os_kernel",
    "clean_state_dict_for_safetensors",
    "compile_regions_deepspeed",
    "compile_regions_fsdp2",
    "convert_bytes",
    "extract_model_from_parallel",
    "get_free_port",
    "get_model_tp_size",
    "get_pretty_name",
    "has_repeated_blocks",
    "is_compiled_module",
    "is_peft_model",
    "is_port_in_use",
    "is_repeated_blocks",
    "merge_dicts",
    "model_has_dtensor",
    "recursive_getattr",
    "wait_for_everyone",
]
