"""Copying the batch that is read ahead on a stream of its own, so that the copy runs beside the step before it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from paceline._internal.core.nested import children, is_container, leaves, send_to_device, tensors_in

_DEVICES_WITH_STREAMS = ("cuda", "xpu")
_PLAIN_VALUES = (str, bytes, int, float, type(None))


class InTransit(NamedTuple):
    """A batch whose copy may be unfinished."""

    batch: Any
    copied: Any
    device: torch.device

    def arrive(self) -> Any:
        """Make the device, and not the host, wait for the copy."""
        stream = torch.get_device_module(self.device).current_stream(self.device)
        stream.wait_event(self.copied)
        for tensor in tensors_in(self.batch):
            # Otherwise a later batch could be copied into this memory while the step still reads it.
            if not tensor.is_cpu:
                tensor.record_stream(stream)
        return self.batch


def has_side_stream(device: torch.device) -> bool:
    return device.type in _DEVICES_WITH_STREAMS


def start_copy(batch: Any, device: torch.device, non_blocking: bool) -> Any:
    """Returns the batch as it is unless all its tensors can be seen, and are on the host."""
    if not all(map(_is_plain, leaves(batch))) or not _is_moved_by_parts(batch):
        return batch
    stream = _side_stream(device)
    with torch.get_device_module(device).stream(stream):
        moved = send_to_device(batch, device, non_blocking)
    return InTransit(moved, stream.record_event(), device)


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for all loaders and epochs, since the allocator keeps a pool for each stream."""
    return torch.get_device_module(device).Stream(device)


def _is_plain(leaf: object) -> bool:
    if type(leaf) is torch.Tensor:
        is_special = leaf.requires_grad or leaf.is_nested or leaf.is_quantized
        return leaf.is_cpu and leaf.layout is torch.strided and not is_special
    return isinstance(leaf, _PLAIN_VALUES)


def _is_moved_by_parts(node: Any) -> bool:
    """A container's own `to` may move tensors that are not among its items. A tokenizer's output has none."""
    if not is_container(node):
        return True
    is_known = not hasattr(node, "to") or type(node).__name__ in ("BatchEncoding", "BatchFeature")
    return is_known and all(map(_is_moved_by_parts, children(node)))
