"""Collective operations on nested tensors and on objects, over any group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from paceline._internal.core.errors import CollectiveError, SettingError
from paceline._internal.core.nested import recursively_apply, tensors_in
from paceline._internal.core.settings.training import DEBUG
from paceline._internal.runtime.distributed.group import Group, as_block, as_bytes, describe_by_rank

_REDUCTIONS = ("sum", "mean", "max", "min", "none")

_ENCLOSED_BYTES = 16384


class TensorLayout(NamedTuple):
    """What the other processes are told of a tensor. A small one on the CPU is enclosed, which spares a round trip."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    content: bytes | None = None


class BatchMark(NamedTuple):
    """Which batch of which loader a process is working on."""

    loader: int
    number: int


def exchange_at(group: Group, operation: str, batch: BatchMark | None, item: Any) -> list[Any]:
    """An exchange that notices when a process has skipped a call, and would mix the results of different batches."""
    marks, items = zip(*group.all_gather_object(operation, (batch, item)), strict=True)
    if None not in marks and len({mark.loader for mark in marks}) == 1 and len(set(marks)) > 1:
        places = describe_by_rank([f"batch {mark.number} of the loader" for mark in marks])
        raise CollectiveError(f"{operation} would mix {places}. Every process must call it for the same batches.")
    return list(items)


def layout_of(tensor: torch.Tensor, enclose: bool = False) -> TensorLayout:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if not (enclose and is_plain and tensor.nbytes <= _ENCLOSED_BYTES):
        return TensorLayout(tuple(tensor.shape), tensor.dtype)
    # A copy, because memory that numpy has seen can never be resized.
    return TensorLayout(tuple(tensor.shape), tensor.dtype, as_bytes(as_block(tensor)).clone().numpy().tobytes())


def gather(group: Group, data: Any, batch: BatchMark | None = None, contribute: bool = True) -> Any:
    """Join each tensor along its first dimension, whose length may differ between processes."""
    if group.size == 1:
        return data
    data = recursively_apply(lambda tensor: torch.atleast_1d(tensor)[: None if contribute else 0], data)
    layouts = iter(_compare_notes(group, "gather", data, batch, enclose=True))
    return recursively_apply(
        lambda leaf: None if leaf is None else gather_rows(group, leaf, next(layouts)),
        data,
        test_type=lambda leaf: leaf is None or isinstance(leaf, torch.Tensor),
        error_on_other_type=True,
    )


def gather_rows(group: Group, tensor: torch.Tensor, layouts: list[TensorLayout]) -> torch.Tensor:
    """Join one tensor, given what every process holds."""
    # An empty tensor often has a default dtype and no trailing dimensions, so it has no say.
    forms = {(shape[1:], dtype) for shape, dtype, _ in layouts if shape[0]} or {
        (layouts[0].shape[1:], layouts[0].dtype)
    }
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
    longest = max(lengths)
    if (tensor.shape, tensor.dtype) != ((longest, *row_shape), dtype):
        padded = tensor.new_zeros((longest, *row_shape), dtype=dtype)
        if len(tensor):
            padded[: len(tensor)] = tensor.detach()
        tensor = padded
    stacked = group.all_gather(tensor)
    if min(lengths) == longest:
        return stacked.flatten(0, 1)
    return torch.cat([rows[:length] for rows, length in zip(stacked, lengths, strict=True)])


def gather_object(group: Group, item: Any, contribute: bool = True) -> Any:
    """Join the processes' lists. Anything else gives a list with one entry per process."""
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
        result = tensor.clone()
        if reduction != "none" and group.size > 1:
            if result.dtype == torch.bool and reduction in ("sum", "mean"):
                result = result.long()
            group.all_reduce(result, "sum" if reduction == "mean" else reduction)
            if reduction == "mean":
                result = result / group.size
        return result if scale == 1 else result * scale

    return recursively_apply(reduce_one, data, error_on_other_type=True)


def broadcast(group: Group, data: Any, source: int) -> Any:
    _check_rank(group, source)
    _check_equal_when_debugging(group, "broadcast", data)
    return recursively_apply(group.broadcast, data, source, error_on_other_type=group.size > 1)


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
    layouts = iter(_compare_notes(group, "pad_across_processes", data, batch))

    def pad(tensor: torch.Tensor) -> torch.Tensor:
        shapes = [layout.shape for layout in next(layouts)]
        if not -tensor.ndim <= dim < tensor.ndim:
            return tensor
        missing = list(tensor.shape)
        missing[dim] = max(shape[dim] for shape in shapes if len(shape) == tensor.ndim) - tensor.shape[dim]
        if not missing[dim]:
            return tensor
        padding = tensor.new_full(missing, pad_index)
        return torch.cat([padding, tensor] if pad_first else [tensor, padding], dim)

    return recursively_apply(pad, data)


def _compare_notes(
    group: Group, operation: str, data: Any, batch: BatchMark | None = None, enclose: bool = False
) -> list[list[TensorLayout]]:
    """For each tensor of `data`, its layout on every process."""
    own = [layout_of(tensor, enclose) for tensor in tensors_in(data)]
    notes = exchange_at(group, operation, batch, (_outline(data), own))
    outlines = [outline for outline, _ in notes]
    if len(set(outlines)) > 1:
        raise CollectiveError(
            f"{operation} got different structures: {describe_by_rank(outlines)}. "
            "Pass the same keys, in the same order, on every process."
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
        for layouts in _compare_notes(group, operation, data):
            if len(set(layouts)) > 1:
                raise CollectiveError(f"Cannot {operation} tensors of {_describe(layouts)}. Make them equal.")


def _check_rank(group: Group, source: int) -> None:
    if not 0 <= source < group.size:
        raise SettingError(f"from_process is {source}, but the processes are numbered 0 to {group.size - 1}.")


def _describe(layouts: list[TensorLayout]) -> str:
    return describe_by_rank([f"shape {shape}, {dtype}" for shape, dtype, _ in layouts])
