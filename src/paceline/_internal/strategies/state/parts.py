"""The part of one weight that this rank holds, for code that keeps a copy which is sharded like the weight."""

from __future__ import annotations

from typing import Any

import torch

from paceline._internal.core.torch_private.dtensor import is_dtensor, local_slices
from paceline._internal.strategies.state.saved import fill


class WeightPart:
    """Of a whole tensor or a DTensor. A copy of the part is a tensor that `new_copy` has made. Use it in `no_grad`."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight
        self.shape: tuple[int, ...] = tuple(weight.shape)
        shards = (weight.device_mesh, weight.placements) if is_dtensor(weight) else None
        # Equal for two parts whose copies can stand for each other.
        self.layout: Any = (self.shape, weight.device, shards)

    @property
    def place(self) -> tuple[int, ...]:
        """Equal on the ranks that have the same `block`."""
        block, starts = self.block()
        return (*starts, *block.shape)

    def memory(self) -> torch.Tensor:
        """What the model computes with. Autograd does not notice a change that is made and undone here."""
        return local(self.weight).data

    def values(self) -> torch.Tensor:
        """This rank's values, as exactly as the optimizer has them."""
        return local(self.weight)

    def block(self) -> tuple[torch.Tensor, list[int]]:
        """`memory` as a box of the whole tensor, and that box's start. Zeros stand for what other ranks hold."""
        starts = [each.start for each in local_slices(self.weight)] if is_dtensor(self.weight) else None
        return self.memory(), starts or [0] * len(self.shape)

    def new_copy(self, dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
        return self.weight.detach().to(device or self.weight.device, dtype, copy=True)

    def assign(self, copy: torch.Tensor) -> None:
        """Make the model compute with these values. All ranks call this and the next two."""
        self.memory().copy_(local(copy))

    def for_checkpoint(self, copy: torch.Tensor) -> torch.Tensor:
        """A whole tensor or a DTensor, which any layout can load."""
        return copy

    def load(self, copy: torch.Tensor, saved: torch.Tensor) -> None:
        """`saved` is what `for_checkpoint` has given, under this layout or another."""
        if is_dtensor(saved) and WeightPart(saved).layout[2] == self.layout[2]:
            local(copy).copy_(local(saved))
        else:
            fill(copy, whole(saved))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Under `no_grad` this is much quicker than `local_tensor`."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
