"""Operations on nested tensors, within a process and between processes."""

from paceline._internal.accelerator.engine_guards import GatheredParameters
from paceline._internal.core.errors import CannotPadNestedTensorWarning
from paceline._internal.core.nested import (
    concatenate,
    find_batch_size,
    find_device,
    is_namedtuple,
    is_torch_tensor,
    listify,
    recursively_apply,
    send_to_device,
    slice_tensors,
)
from paceline._internal.core.tensor_structure import (
    get_data_structure,
    get_shape,
    honor_type,
    ignorant_find_batch_size,
    initialize_tensors,
    is_tensor_information,
    is_torch_xpu_tensor,
    pad_input_tensors,
)
from paceline._internal.precision.autocast import ConvertOutputsToFp32, convert_outputs_to_fp32, convert_to_fp32
from paceline._internal.runtime.distributed.operation_helpers import (
    TENSOR_INT_TO_DTYPE,
    TENSOR_TYPE_TO_INT,
    DistributedOperationException,
    chained_operation,
    copy_tensor_to_devices,
    gather_tensor_shape,
    verify_operation,
)
from paceline._internal.runtime.distributed.world import (
    broadcast,
    broadcast_object_list,
    gather,
    gather_object,
    pad_across_processes,
    reduce,
)

__all__ = [
    "TENSOR_INT_TO_DTYPE",
    "TENSOR_TYPE_TO_INT",
    "CannotPadNestedTensorWarning",
    "ConvertOutputsToFp32",
    "DistributedOperationException",
    "GatheredParameters",
    "broadcast",
    "broadcast_object_list",
    "chained_operation",
    "concatenate",
    "convert_outputs_to_fp32",
    "convert_to_fp32",
    "copy_tensor_to_devices",
    "find_batch_size",
    "find_device",
    "gather",
    "gather_object",
    "gather_tensor_shape",
    "get_data_structure",
    "get_shape",
    "honor_type",
    "ignorant_find_batch_size",
    "initialize_tensors",
    "is_namedtuple",
    "is_tensor_information",
    "is_torch_tensor",
    "is_torch_xpu_tensor",
    "listify",
    "pad_across_processes",
    "pad_input_tensors",
    "recursively_apply",
    "reduce",
    "send_to_device",
    "slice_tensors",
    "verify_operation",
]
