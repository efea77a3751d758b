"""Collective operations on nested tensors and on objects, over any group."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from paceline._internal.core.errors import CannotPadNestedTensorWarning, CollectiveError, SettingError
from paceline._internal.core.nested import recursively_apply, tensors_in
from paceline._internal.core.settings.training import DEBUG
from paceline._internal.runtime.distributed.group import Group, as_block, as_bytes, describe_by_rank

_REDUCTIONS = ("sum", "mean", "max", "min", "none")

_ENCLOSED_BYTES = 16384
# A larger tensor is worth a round trip to find out whether it can stay off the device.
_ALWAYS_VIA_DEVICE_BYTES = 2**20
# Every backend reduces these, and none overflows on a sum of small numbers.
_REDUCIBLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int32, torch.int64, torch.complex64, torch.complex128),
)


class TensorLayout(NamedTuple):
    """What the other ranks are told of a tensor. A small one on the CPU is enclosed, which spares a round trip."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str
    content: bytes | None = None


class BatchMark(NamedTuple):
    """Which batch of which loader a rank is working on."""

    loader: int
    number: int


def exchange_at(group: Group, operation: str, batch: BatchMark | None, item: Any) -> list[Any]:
    """An `all_gather_object` that notices when a rank has skipped a call, and would mix different batches."""
    marks, items = zip(*group.all_gather_object(operation, (batch, item)), strict=True)
    if None not in marks and len({mark.loader for mark in marks}) == 1 and len(set(marks)) > 1:
        places = describe_by_rank([f"batch {mark.number} of the loader" for mark in marks])
        raise CollectiveError(f"{operation} would mix {places}. Every rank must call it for the same batches.")
    return list(items)


def layout_of(tensor: torch.Tensor, enclose: bool = False) -> TensorLayout:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if not (enclose and is_plain and tensor.nbytes <= _ENCLOSED_BYTES):
        return TensorLayout(tuple(tensor.shape), tensor.dtype, tensor.device.type)
    # A copy, because memory that numpy has seen can never be resized.
    return TensorLayout(tuple(tensor.shape), tensor.dtype, "cpu", as_bytes(as_block(tensor)).clone().numpy().tobytes())


def gather(group: Group, data: Any, batch: BatchMark | None = None, contribute: bool = True) -> Any:
    """Join each tensor along its first dimension, whose length may differ between ranks."""
    if group.size == 1:
        return data
    data = recursively_apply(lambda tensor: torch.atleast_1d(tensor)[: None if contribute else 0], data)
    layouts = iter(_all_gather_layouts(group, "gather", data, batch, enclose=True))
    return recursively_apply(
        lambda leaf: None if leaf is None else gather_rows(group, leaf, next(layouts)),
        data,
        test_type=lambda leaf: leaf is None or isinstance(leaf, torch.Tensor),
        error_on_other_type=True,
    )


def gather_rows(group: Group, tensor: torch.Tensor, layouts: list[TensorLayout]) -> torch.Tensor:
    """Join one tensor, given what every rank holds."""
    # An empty tensor often has a default dtype and device and no trailing dimensions, so it has no say.
    filled = [layout for layout in layouts if layout.shape[0]]
    forms = {(layout.shape[1:], layout.dtype) for layout in filled or layouts[:1]}
    if len(forms) > 1:
        raise CollectiveError(
            f"Cannot gather tensors of {_describe(layouts)}. Only the first dimension may differ: "
            "make the others equal with pad_across_processes, and use one dtype."
        )
    ((row_shape, dtype),) = forms
    lengths = [layout.shape[0] for layout in layouts]
    contents = [layout.content for layout in layouts if layout.content is not None]
    if len(contents) == len(layouts):
        joined = tensor.new_empty((sum(lengths), *row_shape), dtype=dtype)
        if joined.numel():
            as_bytes(joined).copy_(torch.frombuffer(bytearray().join(contents), dtype=torch.uint8))
        return joined
    longest, device_types = max(lengths), {layout.device_type for layout in filled}
    if filled and tensor.device.type not in device_types:
        tensor = tensor.to(group.device if group.device.type in device_types else min(device_types))
    if (tensor.shape, tensor.dtype) != ((longest, *row_shape), dtype):
        padded = tensor.new_zeros((longest, *row_shape), dtype=dtype)
        if len(tensor):
            padded[: len(tensor)] = tensor.detach()
        tensor = padded
    stacked = group.all_gather(tensor, via_device=device_types != {"cpu"})
    if min(lengths) == longest:
        return stacked.flatten(0, 1)
    return torch.cat([rows[:length] for rows, length in zip(stacked, lengths, strict=True)])


def gather_object(group: Group, item: Any, contribute: bool = True) -> Any:
    """Join the ranks' lists. Anything else gives a list with one entry per rank."""
    if group.size == 1:
        return item if isinstance(item, (list, tuple)) else [item]
    parts = [part for box in group.all_gather_object("gather_object", [item] * contribute) for part in box]
    if all(isinstance(part, (list, tuple)) for part in parts):
        return [entry for part in parts for entry in part]
    return parts


def reduce(group: Group, data: Any, reduction: str, scale: float) -> Any:
    if reduction not in _REDUCTIONS:
        raise SettingError(f"reduction is {reduction!r}, but it must be one of {', '.join(_REDUCTIONS)}.")
    _check_equal_when_debugging(group, "reduce", data)

    def reduce_one(tensor: torch.Tensor) -> torch.Tensor:
        if reduction == "none" or group.size == 1:
            return tensor.clone() if scale == 1 else tensor * scale
        result = _all_reduce_copy(group, tensor, reduction)
        if reduction == "mean":
            result = result / group.size
        if scale != 1:
            result = result * scale
        is_count = tensor.dtype == torch.bool and (reduction == "sum" or scale != 1)
        is_fraction = result.is_floating_point() and not tensor.is_floating_point()
        return result if is_count or is_fraction else result.to(tensor.dtype)

    return recursively_apply(reduce_one, data, error_on_other_type=True)


def broadcast(group: Group, data: Any, source: int) -> Any:
    _check_rank(group, source)
    _check_equal_when_debugging(group, "broadcast", data)
    return recursively_apply(
        lambda tensor: group.broadcast(tensor, source, _goes_via_device(group, tensor)),
        data,
        error_on_other_type=group.size > 1,
    )


def broadcast_object_list(group: Group, objects: list[Any], source: int) -> list[Any]:
    _check_rank(group, source)
    received = group.broadcast_object(list(objects) if group.rank == source else [], source)
    if group.rank != source:
        objects[:] = received
    return objects


def pad_across_processes(
    group: Group, data: Any, dim: int, pad_index: float, pad_first: bool, batch: BatchMark | None = None
) -> Any:
    if group.size == 1:
        return data
    shaped = recursively_apply(lambda tensor: torch.empty(0) if tensor.is_nested else tensor, data)
    layouts = iter(_all_gather_layouts(group, "pad_across_processes", shaped, batch))

    def pad(tensor: torch.Tensor) -> torch.Tensor:
        shapes = [layout.shape for layout in next(layouts)]
        if tensor.is_nested:
            message = "A nested tensor has no one length, so it was not padded. Call to_padded_tensor first."
            warnings.warn(message, CannotPadNestedTensorWarning, stacklevel=2)
            return tensor
        if not -tensor.ndim <= dim < tensor.ndim:
            return tensor
        missing = list(tensor.shape)
        missing[dim] = max(shape[dim] for shape in shapes if len(shape) == tensor.ndim) - tensor.shape[dim]
        if not missing[dim]:
            return tensor
        padding = tensor.new_full(missing, pad_index)
        return torch.cat([padding, tensor] if pad_first else [tensor, padding], dim)

    return recursively_apply(pad, data)


def _all_reduce_copy(group: Group, tensor: torch.Tensor, reduction: str) -> torch.Tensor:
    """The result may have a wider dtype. For `mean` it is the sum."""
    dtype, via_device = tensor.dtype, _goes_via_device(group, tensor)
    if dtype == torch.uint64 and reduction in ("max", "min"):
        sign = torch.iinfo(torch.int64).min  # Flipping this bit gives signed numbers the order of the unsigned ones.
        return (group.all_reduce(tensor.view(torch.int64) ^ sign, reduction, via_device) ^ sign).view(dtype)
    if dtype == torch.uint64 and reduction == "mean":
        dtype = torch.float64
    elif dtype not in _REDUCIBLE:
        dtype = torch.complex64 if dtype.is_complex else torch.float32 if dtype.is_floating_point else torch.int64
    return group.all_reduce(tensor.to(dtype, copy=True), "sum" if reduction == "mean" else reduction, via_device)


def _goes_via_device(group: Group, tensor: torch.Tensor) -> bool:
    """The same on every rank, although a script's tensor may be on the CPU on some and on the device on others."""
    is_one_group = group.cpu_group is group.device_group
    return is_one_group or tensor.nbytes <= _ALWAYS_VIA_DEVICE_BYTES or group.any(not tensor.is_cpu)


def _all_gather_layouts(
    group: Group, operation: str, data: Any, batch: BatchMark | None = None, enclose: bool = False
) -> list[list[TensorLayout]]:
    """For each tensor of `data`, its layout on every rank."""
    own = [layout_of(tensor, enclose) for tensor in tensors_in(data)]
    notes = exchange_at(group, operation, batch, (_outline(data), own))
    outlines = [outline for outline, _ in notes]
    if len(set(outlines)) > 1:
        raise CollectiveError(
            f"{operation} got different structures: {describe_by_rank(outlines)}. "
            "Pass the same keys, in the same order, on every rank."
        )
    return [list(column) for column in zip(*(layouts for _, layouts in notes), strict=True)]


def _outline(data: Any) -> str:
    """The structure as text, with the tensors marked."""
    if isinstance(data, Mapping):
        return "{" + ", ".join(f"{key!r}: {_outline(value)}" for key, value in data.items()) + "}"
    if isinstance(data, (list, tuple)) and tensors_in(data):
        return "[" + ", ".join(map(_outline, data)) + "]"
    return "tensor" if isinstance(data, torch.Tensor) else "object"


def _check_equal_when_debugging(group: Group, operation: str, data: Any) -> None:
    if group.size > 1 and DEBUG.resolve().value:
        for layouts in _all_gather_layouts(group, operation, data):
            if len({(layout.shape, layout.dtype) for layout in layouts}) > 1:
                raise CollectiveError(f"Cannot {operation} tensors of {_describe(layouts)}. Make them equal.")


def _check_rank(group: Group, source: int) -> None:
    if not 0 <= source < group.size:
        raise SettingError(f"from_process is {source}, but the ranks are numbered 0 to {group.size - 1}.")


def _describe(layouts: list[TensorLayout]) -> str:
    return describe_by_rank([f"shape {layout.shape}, {layout.dtype}" for layout in layouts])
