"""Describing, rebuilding and padding the tensors of a nested structure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from paceline._internal.core.nested import find_batch_size, rebuild, recursively_apply


@dataclass
class TensorInformation:
    """What it takes to make room for a tensor.

    Args:
        shape: The tensor's shape.
        dtype: Its dtype.
    """

    shape: torch.Size
    dtype: torch.dtype


def is_tensor_information(tensor_info: object) -> bool:
    """Whether an object is a `TensorInformation`.

    Args:
        tensor_info: The object to test.
    """
    return isinstance(tensor_info, TensorInformation)


def is_torch_xpu_tensor(tensor: object) -> bool:
    """Whether an object is a tensor on an Intel GPU.

    Args:
        tensor: The object to test.
    """
    return isinstance(tensor, torch.Tensor) and tensor.is_xpu


def get_data_structure(data: Any) -> Any:
    """Replace every tensor by its `TensorInformation`.

    Args:
        data: A tensor, or nested lists, tuples and mappings of tensors.
    """
    return recursively_apply(lambda tensor: TensorInformation(tensor.shape, tensor.dtype), data)


def initialize_tensors(data_structure: Any) -> Any:
    """Replace every `TensorInformation` by a tensor whose values are not set.

    Args:
        data_structure: What `get_data_structure` returned.
    """
    return recursively_apply(
        lambda info: torch.empty(info.shape, dtype=info.dtype), data_structure, test_type=is_tensor_information
    )


def get_shape(data: Any) -> Any:
    """Replace every tensor by its shape, as a list.

    Args:
        data: A tensor, or nested lists, tuples and mappings of tensors.
    """
    return recursively_apply(lambda tensor: list(tensor.shape), data)


def honor_type(obj: Any, generator: Iterable[Any]) -> Any:
    """A sequence of the same type as another.

    Args:
        obj: A list, a tuple or a named tuple.
        generator: The new items.
    """
    return rebuild(obj, generator)


def ignorant_find_batch_size(data: Any) -> int | None:
    """Like `find_batch_size`, but None where there is no tensor with a batch dimension.

    Args:
        data: Any object.
    """
    try:
        return find_batch_size(data)
    except ValueError:
        return None


def move_to_device(state: Any, device: torch.device | str | int) -> Any:
    """Move every tensor, and nothing else, to a device.

    Args:
        state: Nested lists, tuples and mappings, such as an optimizer's state dict.
        device: The device.
    """
    return recursively_apply(lambda tensor: tensor.to(device), state)


def pad_input_tensors(tensor: Any, batch_size: int, num_processes: int, dim: int = 0) -> Any:
    """Repeat the last sample until the batch divides evenly between the ranks.

    Args:
        tensor: A tensor, or nested lists, tuples and mappings of tensors.
        batch_size: The samples in the batch.
        num_processes: The number of ranks.
        dim: The batch dimension.
    """
    missing = -batch_size % num_processes
    return recursively_apply(lambda each: torch.cat([each, *[each.narrow(dim, -1, 1)] * missing], dim), tensor)
