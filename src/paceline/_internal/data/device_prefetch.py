"""Moving batches to the device through pinned memory and on a side stream, so that the host need not wait."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from paceline._internal.core.nested import children, is_container, send_to_device
from paceline._internal.runtime.transfers import Link, Upload, is_dense_on_host, link_to

_PLAIN_VALUES = (str, bytes, int, float, type(None))


class InTransit(NamedTuple):
    """A batch whose copy may be unfinished."""

    batch: Any
    upload: Upload


@dataclass
class BatchMover:
    """Moves the batches of one iteration over a loader.

    Attributes:
        keeps_pinned: Nothing rewrites a pinned tensor of a batch, so the device can read it at any later time.
    """

    device: torch.device
    link: Link
    non_blocking: bool
    keeps_pinned: bool

    @classmethod
    def to(cls, device: torch.device | str | None, non_blocking: bool, pin_memory: bool) -> BatchMover | None:
        """None for a device without streams."""
        if device is None or (link := link_to(torch.device(device))) is None:
            return None
        return cls(torch.device(device), link, non_blocking, non_blocking or pin_memory)

    def start(self, batch: Any) -> Any:
        """For the batch that is read ahead. One that runs code of its own when it is moved is left for `finish`."""
        return self._move(batch, joins=False) if _is_plain(batch) else batch

    def finish(self, batch: Any) -> Any:
        """The batch, ready for the current stream."""
        if type(batch) is not InTransit:
            batch = self._move(batch, joins=not _is_plain(batch))
        batch.upload.join()
        return batch.batch

    def _move(self, batch: Any, joins: bool) -> InTransit:
        whole = Upload(self.link)

        def move(tensor: torch.Tensor) -> torch.Tensor:
            upload = Upload(self.link) if joins else whole
            is_kept = self.keeps_pinned and tensor.is_pinned()
            copy = upload.add(tensor, tensor.dtype) if is_kept else upload.add_snapshot(tensor)
            if joins:
                upload.join()
            return copy

        with _ReplacedMoves(self.device, move):
            moved = send_to_device(batch, self.device, self.non_blocking)
        whole.flush()
        return InTransit(moved, whole)


class _ReplacedMoves(TorchFunctionMode):
    """Answers `tensor.to(device)` with a function, so that a batch's own `to` still decides what is moved."""

    def __init__(self, device: torch.device, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._device, self._move = device, move

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to and is_dense_on_host(args[0]):
            wishes = [*args[1:], *(value for key, value in kwargs.items() if key != "non_blocking")]
            if len(wishes) == 1 and isinstance(wishes[0], torch.device) and wishes[0] == self._device:
                return self._move(args[0])
        return func(*args, **kwargs)


def _is_plain(node: Any) -> bool:
    """A container's own `to` may compute with what it has moved. That of a tokenizer's output does not."""
    if not is_container(node):
        return isinstance(node, _PLAIN_VALUES) or is_dense_on_host(node)
    is_known = not hasattr(node, "to") or type(node).__name__ in ("BatchEncoding", "BatchFeature")
    return is_known and all(map(_is_plain, children(node)))
