"""Sending updated weights from their owners to the other processes, a bucket at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from paceline._internal.runtime.distributed.group import Group

# A larger weight travels from and into its own memory. Buffers for all would cost much of what sharding saves.
PACKED_BELOW = 1 << 20
LEAST_BUCKET = 16 << 20
_MOST_BUCKETS = 8  # For each process, since each is a call of the optimizer.


class ParamBroadcaster:
    """The plan for one set of parameters. It keeps its buffers from step to step."""

    def __init__(self, parameters: Sequence[torch.Tensor], owners: Mapping[torch.Tensor, int], group: Group) -> None:
        self._group = group
        self._key = _key_of(parameters)
        self._parameters = list(parameters)
        shares: list[list[torch.Tensor]] = [[] for _ in range(group.size)]
        for parameter in parameters:
            shares[owners[parameter]].append(parameter)
        timed = [pair for owner, share in enumerate(shares) for pair in _buckets_of(share, owner)]
        # In the order in which they will be ready, so that no bucket queues behind one that is still being updated.
        self._buckets = [bucket for _, bucket in sorted(timed, key=lambda pair: pair[0])]

    def suits(self, parameters: Sequence[torch.Tensor]) -> bool:
        return _key_of(parameters) == self._key

    def run(self, update: Callable[[list[torch.Tensor]], None] | None) -> None:
        """Call `update` for each of this process's buckets, while earlier ones travel. All processes call."""
        rank, sending = self._group.rank, []
        for bucket in self._buckets:
            if bucket.owner == rank:
                if update is not None:
                    update(bucket.parameters)
                bucket.pack()
            sending.append([self._group.start_broadcast(each, bucket.owner) for each in bucket.messages()])
        for bucket, works in zip(self._buckets, sending, strict=True):
            for work in works:
                work.wait()
            if bucket.owner != rank:
                bucket.unpack()
        # Autograd must notice a backward pass through weights that have changed.
        torch.autograd.graph.increment_version(self._parameters)


class _Bucket:
    def __init__(self, parameters: list[torch.Tensor], owner: int) -> None:
        self.parameters, self.owner = parameters, owner
        self._direct: list[torch.Tensor] = []
        kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for parameter in parameters:
            if parameter.nbytes >= PACKED_BELOW and _is_one_block(parameter):
                self._direct.append(parameter)
            elif parameter.numel():
                kinds.setdefault((parameter.device, parameter.dtype), []).append(parameter)
        self._packs = [_Pack(each) for each in kinds.values()]

    def messages(self) -> list[torch.Tensor]:
        return [*self._direct, *(pack.buffer for pack in self._packs)]

    @torch.no_grad()
    def pack(self) -> None:
        for pack in self._packs:
            torch._foreach_copy_(pack.slots, pack.parameters)

    @torch.no_grad()
    def unpack(self) -> None:
        for pack in self._packs:
            torch._foreach_copy_(pack.parameters, pack.slots)


class _Pack:
    def __init__(self, parameters: list[torch.Tensor]) -> None:
        sizes = [each.numel() for each in parameters]
        self.parameters = parameters
        self.buffer = parameters[0].detach().new_empty(sum(sizes))
        self.slots = [part.view(each.shape) for part, each in zip(self.buffer.split(sizes), parameters, strict=True)]


def _buckets_of(share: list[torch.Tensor], owner: int) -> list[tuple[int, _Bucket]]:
    """Each with the bytes that its owner will have updated by its end."""
    total = sum(each.nbytes for each in share)
    least = max(LEAST_BUCKET, total // _MOST_BUCKETS)
    buckets, begun, start, done = [], [], 0, 0
    # A huge weight goes first, so that the others are updated while it travels, and the small ones end in one pack.
    for parameter in sorted(share, key=lambda each: -each.nbytes):
        begun.append(parameter)
        done += parameter.nbytes
        if done - start >= least:
            buckets.append((done, _Bucket(begun, owner)))
            begun, start = [], done
    return [*buckets, (done, _Bucket(begun, owner))] if begun else buckets


def _is_one_block(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _key_of(parameters: Sequence[torch.Tensor]) -> list[Any]:
    return [(id(each), each.dtype, each.device, each.shape, each.stride()) for each in parameters]
