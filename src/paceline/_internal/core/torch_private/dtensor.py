"""Recognising DTensors without importing them, and finding this rank's part of one."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    import torch
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    """Importing the class is slow, and no instance can exist before something has imported it."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's memory of a tensor: the local shard of a DTensor, outside autograd, or any other tensor itself."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def local_slices(tensor: DTensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole tensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
