"""A set of processes that communicate. All of Paceline's own traffic goes through this class."""

from __future__ import annotations

import functools
import logging
import pickle
import struct
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline._internal.core.errors import CollectiveError
from paceline._internal.runtime.devices import CPU
from paceline._internal.runtime.watchdog import collective_log

T = TypeVar("T")
_ONE_PROCESS = 2**32
_LENGTH = struct.Struct("<Q")
_LEAST_ENVELOPE, _ALL_ENVELOPES = 512, 16384  # Bytes.
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """Processes and the channels between them. The default is one process alone.

    Attributes:
        device: Where tensors must be to travel over `device_group`.
        cpu_group: Carries objects and CPU tensors, so that bookkeeping never waits for the device.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = CPU
    device_group: dist.ProcessGroup | None = None
    cpu_group: dist.ProcessGroup | None = None

    @classmethod
    def around(cls, channel: dist.ProcessGroup, device: torch.device, timeout: timedelta | None = None) -> Group:
        """Wrap a torch process group. Every member of it must call this."""
        host = channel
        if channel.size() > 1 and not _carries_cpu_tensors(channel):
            host = _open_host_channel(channel, device, timeout) or channel
        collective_log.open_tally(host.group_name)
        return cls(channel.rank(), channel.size(), device, channel, host)

    @functools.cached_property
    def host_device(self) -> torch.device:
        """Where bookkeeping must be to travel over `cpu_group`: the CPU, unless only the device is connected."""
        channel = self.cpu_group
        is_device_only = channel is not None and channel is self.device_group and not _carries_cpu_tensors(channel)
        return self.device if is_device_only else CPU

    def all_gather_object(self, operation: str, item: T) -> list[T]:
        """Every process's `item`, in rank order. Raises on all if they are not in the same `operation`."""
        if self.size == 1:
            return [item]
        with self._entering("exchange", operation):
            received = [pickle.loads(each) for each in self._gather_messages(pickle.dumps((operation, item)))]
        operations = [name for name, _ in received]
        if any(name != operation for name in operations):
            raise CollectiveError(
                f"The processes are in different operations: {describe_by_rank(operations)}. "
                "Every process must make the same collective calls, in the same order."
            )
        return [value for _, value in received]

    def broadcast_object(self, item: T, source: int = 0) -> T:
        """The `item` of process `source`."""
        if self.size == 1:
            return item
        box = [item]
        with self._entering(f"share from {source}"):
            dist.broadcast_object_list(box, group=self.cpu_group, group_src=source)
        return box[0]

    def scatter_object(self, items: list[T] | None) -> T:
        """This process's entry of the first process's `items`."""
        if self.size == 1 and items:
            return items[0]
        box: list[Any] = [None]
        with self._entering("hand_out"):
            dist.scatter_object_list(box, items, group=self.cpu_group, group_src=0)
        received: T = box[0]
        return received

    def any(self, condition: bool) -> bool:
        """Whether `condition` holds on at least one process."""
        # The high bits count the processes, so that another rank's `reduce` of a number cannot pass for this call.
        present, holders = divmod(int(self.all_reduce(torch.tensor(_ONE_PROCESS + bool(condition)))), _ONE_PROCESS)
        if present != self.size:
            raise CollectiveError(
                "The processes are in different operations: some agree on a condition, as in check_trigger, and "
                "others reduce. Every process must make the same collective calls, in the same order."
            )
        return holders > 0

    def barrier(self) -> None:
        self.all_gather_object("wait_for_everyone", None)

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum") -> torch.Tensor:
        """Replace `tensor`, in place, by its `sum`, `max` or `min` over the processes."""
        if self.size > 1:
            travelling, channel = self._route(tensor)
            with self._entering("all_reduce"):
                dist.all_reduce(travelling, getattr(dist.ReduceOp, reduction.upper()), group=channel)
            _copy_back(tensor, travelling)
        return tensor

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """Replace `tensor`, in place, by that of process `source`."""
        if self.size > 1:
            travelling, channel = self._route(tensor)
            with self._entering(f"broadcast from {source}"):
                dist.broadcast(as_bytes(travelling), group=channel, group_src=source)
            _copy_back(tensor, travelling)
        return tensor

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> dist.Work:
        """Begin a `broadcast` of a tensor that fills one block of memory, and is laid out alike on all."""
        channel = self.cpu_group if tensor.is_cpu else self.device_group
        with self._entering(f"broadcast from {source}"):
            work: dist.Work = dist.broadcast(as_bytes(tensor.detach()), group=channel, group_src=source, async_op=True)
        return work

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every process's tensor, stacked in rank order. The shapes must be equal."""
        travelling, channel = self._route(tensor)
        stacked = travelling.new_empty((self.size, *tensor.shape))
        if self.size == 1:
            stacked[0] = travelling
        elif tensor.numel():
            parts = list(as_bytes(stacked).view(self.size, -1))
            with self._entering("all_gather"):
                dist.all_gather(parts, as_bytes(travelling), group=channel)
        return stacked.to(tensor.device)

    def _gather_messages(self, message: bytes) -> list[memoryview]:
        """One round trip if all fit their envelopes, where torch's `all_gather_object` always takes two.

        The messages come with padding, which pickle ignores.
        """
        room = max(_LEAST_ENVELOPE, _ALL_ENVELOPES // self.size)
        envelopes = self._gather_padded(_LENGTH.pack(len(message)) + message[:room], _LENGTH.size + room)
        longest = max(_LENGTH.unpack_from(each)[0] for each in envelopes)
        if longest > room:
            return self._gather_padded(message, longest)
        return [each[_LENGTH.size :] for each in envelopes]

    def _gather_padded(self, content: bytes, length: int) -> list[memoryview]:
        # torch's own memory: gloo's thread may be the last to hold it, and would need Python's lock to free a buffer.
        padded = torch.zeros(length, dtype=torch.uint8, device=CPU)
        padded.numpy().data[: len(content)] = content
        own = padded.to(self.host_device)
        stacked = own.new_empty((self.size, length))
        dist.all_gather(list(stacked.unbind()), own, group=self.cpu_group)
        return [row.data for row in stacked.cpu().numpy()]

    def _entering(self, kind: str, label: str | None = None) -> collective_log.Operation:
        """Tells the stall watch."""
        return collective_log.Operation(self.cpu_group.group_name if self.cpu_group else "", kind, label)

    def _route(self, tensor: torch.Tensor) -> tuple[torch.Tensor, dist.ProcessGroup | None]:
        tensor = as_block(tensor)
        if tensor.is_cpu and self.cpu_group is not self.device_group:
            return tensor, self.cpu_group
        return tensor.to(self.device), self.device_group


def describe_by_rank(values: list[Any]) -> str:
    """Text such as "(2, 3) on rank 0; (3, 2) on ranks 1, 2", short however many ranks there are."""
    ranks: dict[str, list[str]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(str(value), []).append(str(rank))
    return "; ".join(
        f"{value} on rank{'s' * (len(names) > 1)} {', '.join(names[:8])}{', ...' * (len(names) > 8)}"
        for value, names in list(ranks.items())[:8]
    )


def as_block(tensor: torch.Tensor) -> torch.Tensor:
    """The values as one block of memory, which is the tensor's own if it is such a block."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Backends refuse some dtypes, and none refuses bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _carries_cpu_tensors(channel: dist.ProcessGroup) -> bool:
    return any(name in dist.get_backend(channel) for name in ("gloo", "mpi", "fake"))


def _copy_back(tensor: torch.Tensor, travelled: torch.Tensor) -> None:
    if travelled.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(travelled)


def _open_host_channel(
    channel: dist.ProcessGroup, device: torch.device, timeout: timedelta | None
) -> dist.ProcessGroup | None:
    """A gloo twin of `channel`. Gloo cannot connect on some clusters where the device's backend can."""
    host: dist.ProcessGroup | None = None
    try:
        ranks = dist.get_process_group_ranks(channel)
        is_part = len(ranks) < dist.get_world_size()
        host = dist.new_group(ranks, timeout=timeout, backend="gloo", use_local_synchronization=is_part)
    except RuntimeError as error:
        _log.warning("Gloo did not connect (%s). Setting GLOO_SOCKET_IFNAME spares the device some waits.", error)
    failures = torch.tensor(int(host is None), device=device)
    dist.all_reduce(failures, group=channel)
    return None if failures.item() else host
