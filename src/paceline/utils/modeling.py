"""Measuring models and placing their tensors."""

from paceline._internal.bigmodel.checkpoint_files import load_state_dict
from paceline._internal.bigmodel.device_map.infer import get_balanced_memory, infer_auto_device_map
from paceline._internal.bigmodel.device_map.max_memory import get_max_memory
from paceline._internal.bigmodel.device_map.size_helpers import (
    fallback_allocate,
    get_module_leaves,
    get_module_size_with_ties,
)
from paceline._internal.bigmodel.device_map.validate import (
    check_device_map,
    check_tied_parameters_on_same_device,
    clean_device_map,
)
from paceline._internal.bigmodel.devices import check_device_same, normalize_device
from paceline._internal.bigmodel.hooks.align_devices import (
    align_module_device,
    get_state_dict_offloaded_model,
    has_offloaded_params,
)
from paceline._internal.bigmodel.loading import load_checkpoint_in_model
from paceline._internal.bigmodel.offload_folder import load_offloaded_weights
from paceline._internal.bigmodel.offloaded_state import get_state_dict_from_offload
from paceline._internal.bigmodel.sizes import (
    CustomDtype,
    calculate_maximum_sizes,
    compute_module_sizes,
    compute_module_total_buffer_size,
    dtype_byte_size,
    get_max_layer_size,
)
from paceline._internal.bigmodel.tensors import (
    check_tied_parameters_in_config,
    find_tied_parameters,
    get_non_persistent_buffers,
    id_tensor_storage,
    named_module_tensors,
    retie_parameters,
    set_module_tensor_to_device,
)
from paceline._internal.core.sizes import convert_file_size_to_int
from paceline._internal.runtime.machine import get_accelerator_free_memory

__all__ = [
    "CustomDtype",
    "align_module_device",
    "calculate_maximum_sizes",
    "check_device_map",
    "check_device_same",
    "check_tied_parameters_in_config",
    "check_tied_parameters_on_same_device",
    "clean_device_map",
    "compute_module_sizes",
    "compute_module_total_buffer_size",
    "convert_file_size_to_int",
    "dtype_byte_size",
    "fallback_allocate",
    "find_tied_parameters",
    "get_accelerator_free_memory",
    "get_balanced_memory",
    "get_max_layer_size",
    "get_max_memory",
    "get_module_leaves",
    "get_module_size_with_ties",
    "get_non_persistent_buffers",
    "get_state_dict_from_offload",
    "get_state_dict_offloaded_model",
    "has_offloaded_params",
    "id_tensor_storage",
    "infer_auto_device_map",
    "load_checkpoint_in_model",
    "load_offloaded_weights",
    "load_state_dict",
    "named_module_tensors",
    "normalize_device",
    "retie_parameters",
    "set_module_tensor_to_device",
]
