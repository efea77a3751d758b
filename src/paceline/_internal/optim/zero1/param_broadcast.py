"""Sending updated weights from their owners to the other ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from paceline._internal.core.torch_private.foreach import copy_all
from paceline._internal.runtime.distributed.group import Group

# A larger weight travels from and into its own memory. Buffers for all would cost much of what sharding saves.
PACKED_BELOW = 1 << 20


@torch.no_grad()
def broadcast_parameters(parameters: Sequence[torch.Tensor], owners: Mapping[torch.Tensor, int], group: Group) -> None:
    """Every rank calls this, with the same parameters in the same order."""
    works, arriving = [], []
    small: dict[tuple[int, torch.device, torch.dtype], list[torch.Tensor]] = {}
    for parameter in parameters:
        is_one_block = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
        if parameter.nbytes >= PACKED_BELOW and is_one_block:
            works.append(group.start_broadcast(parameter, owners[parameter]))
        elif parameter.numel():
            small.setdefault((owners[parameter], parameter.device, parameter.dtype), []).append(parameter)
    for (owner, device, dtype), members in small.items():
        sizes = [each.numel() for each in members]
        buffer = torch.empty(sum(sizes), dtype=dtype, device=device)
        slots = [part.view(each.shape) for part, each in zip(buffer.split(sizes), members, strict=True)]
        if owner == group.rank:
            copy_all(slots, members)
        else:
            arriving.append((members, slots))
        works.append(group.start_broadcast(buffer, owner))
    for work in works:
        work.wait()
    for members, slots in arriving:
        copy_all(members, slots)
    # Autograd must notice a backward pass through weights that have changed.
    torch.autograd.graph.increment_version(parameters)
