"""Parts for collectives that a script writes itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from paceline._internal.core.errors import CollectiveError, SettingError
from paceline._internal.core.objects import get_pretty_name
from paceline._internal.core.settings.training import DEBUG
from paceline._internal.core.tensor_structure import TensorInformation, get_data_structure, get_shape
from paceline._internal.runtime.active_iterations import ACTIVE_ITERATIONS
from paceline._internal.runtime.distributed.group import describe_by_rank
from paceline._internal.runtime.process import current

DistributedOperationException = CollectiveError

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_OTHERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool)
TENSOR_INT_TO_DTYPE = dict(enumerate([*_FLOATS, *_OTHERS], start=1))
TENSOR_TYPE_TO_INT = {dtype: number for number, dtype in TENSOR_INT_TO_DTYPE.items()}


def copy_tensor_to_devices(tensor: torch.Tensor | None = None) -> torch.Tensor:
    """Give every rank, on its device, a tensor that only one of them has.

    Args:
        tensor: The tensor on one rank, and None on all others.
    """
    source, info = _find_holder("copy_tensor_to_devices", tensor)
    world = current().world
    copy = torch.empty(info.shape, dtype=info.dtype, device=current().device)
    if tensor is not None:
        copy.copy_(tensor.detach())
    return world.broadcast(copy, source) if copy.numel() else copy


def gather_tensor_shape(tensor: torch.Tensor | None) -> tuple[torch.Tensor, int]:
    """The shape of a tensor that only one rank has, and the key of its dtype in `TENSOR_INT_TO_DTYPE`.

    Args:
        tensor: The tensor on one rank, and None on all others.
    """
    _, info = _find_holder("gather_tensor_shape", tensor)
    if info.dtype not in TENSOR_TYPE_TO_INT:
        raise SettingError(f"{info.dtype} has no number in TENSOR_TYPE_TO_INT. Use copy_tensor_to_devices.")
    return torch.tensor(info.shape, dtype=torch.int32, device=current().device), TENSOR_TYPE_TO_INT[info.dtype]


def _find_holder(operation: str, tensor: torch.Tensor | None) -> tuple[int, TensorInformation]:
    ACTIVE_ITERATIONS.join_collective()
    infos = current().world.all_gather_object(operation, get_data_structure(tensor))
    holders = [rank for rank, info in enumerate(infos) if info is not None]
    if len(holders) != 1:
        raise CollectiveError(f"{operation} got a tensor on {len(holders)} ranks. Pass None on all ranks but one.")
    return holders[0], infos[holders[0]]


def verify_operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that, in debug mode, first checks that all ranks pass tensors of the same shapes.

    Args:
        function: A collective, whose tensors are its first argument or the keyword `tensor`.
    """

    @functools.wraps(function)
    def verified(*args: Any, **kwargs: Any) -> Any:
        if DEBUG.resolve().value:
            name = get_pretty_name(function)
            shapes = current().world.all_gather_object(name, get_shape(args[0] if args else kwargs.get("tensor")))
            if any(each != shapes[0] for each in shapes):
                found = describe_by_rank([str(each) for each in shapes])
                raise CollectiveError(f"{name} needs the same shapes on all ranks, but got {found}. Pad them first.")
        return function(*args, **kwargs)

    return verified


def chained_operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that adds the function's name to the error of a collective inside it.

    Args:
        function: A function that calls collectives.
    """

    @functools.wraps(function)
    def chained(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except CollectiveError as error:
            raise CollectiveError(f"In {get_pretty_name(function)}: {error}") from error

    return chained
