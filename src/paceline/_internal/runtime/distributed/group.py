"""A set of ranks, and the collectives that Paceline runs over them."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline._internal.core.errors import CollectiveError
from paceline._internal.runtime.devices import CPU, wait_for_stream
from paceline._internal.runtime.distributed import pickling
from paceline._internal.runtime.watchdog import collective_log

T = TypeVar("T")
_ONE_RANK = 2**32
_LENGTH = struct.Struct("<Q")
_LEAST_ENVELOPE, _ALL_ENVELOPES = 512, 16384  # Bytes.
_SAME_ORDER = "Every rank must make the same collective calls, in the same order."


@dataclass(frozen=True)
class Group:
    """Ranks and the process groups between them. The default is one rank alone.

    A CPU tensor travels over `cpu_group` and any other over `device_group`, so the ranks must agree on where their
    tensors are. Where they may not, pass `via_device=True`.

    Attributes:
        device: Where tensors must be to travel over `device_group`.
        cpu_group: Carries objects and CPU tensors, so that bookkeeping never waits for the device. It may be
            `device_group` itself.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = CPU
    device_group: dist.ProcessGroup | None = None
    cpu_group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, device_group: dist.ProcessGroup, cpu_group: dist.ProcessGroup, device: torch.device) -> Group:
        collective_log.open_log(cpu_group.group_name)
        return cls(device_group.rank(), device_group.size(), device, device_group, cpu_group)

    @functools.cached_property
    def host_device(self) -> torch.device:
        """Where bookkeeping must be to travel over `cpu_group`: the CPU, unless only the device is connected."""
        group = self.cpu_group
        is_device_only = group is not None and group is self.device_group and not carries_cpu_tensors(group)
        return self.device if is_device_only else CPU

    def all_gather_object(self, operation: str, item: T) -> list[T]:
        """Every rank's `item`, in rank order. Raises on all if they are not in the same `operation`."""
        if self.size == 1:
            return [item]
        message = pickling.dumps((operation, item))
        with self._entering("all_gather_object", operation):
            messages = self._gather_messages(message)
        received = [pickling.loads(each, self.device) for each in messages]
        operations = [name for name, _ in received]
        if any(name != operation for name in operations):
            raise CollectiveError(
                f"The ranks are in different operations: {describe_by_rank(operations)}. {_SAME_ORDER}"
            )
        return [value for _, value in received]

    def broadcast_object(self, item: T, source: int = 0) -> T:
        """The `item` of rank `source`."""
        if self.size == 1:
            return item
        box = [pickling.dumps(item) if self.rank == source else b""]
        with self._entering(f"broadcast_object from {source}"):
            dist.broadcast_object_list(box, group=self.cpu_group, group_src=source)
        received: T = item if self.rank == source else pickling.loads(box[0], self.device)
        return received

    def scatter_object(self, items: list[T] | None) -> T:
        """This rank's entry of the first rank's `items`."""
        if self.size == 1 and items:
            return items[0]
        box, messages = [b""], None if items is None else [pickling.dumps(each) for each in items]
        with self._entering("scatter_object"):
            dist.scatter_object_list(box, messages, group=self.cpu_group, group_src=0)
        received: T = pickling.loads(box[0], self.device)
        return received

    def any(self, condition: bool) -> bool:
        """Whether `condition` holds on at least one rank."""
        return self.start_any(condition).result()

    def start_any(self, condition: bool) -> PendingAny:
        """Begin `any` without waiting for the other ranks."""
        # The high bits count the ranks, so that another rank's `reduce` of a number cannot pass for this call.
        total, work = torch.full((), _ONE_RANK + bool(condition), dtype=torch.int64, device=self.host_device), None
        with self._entering("any") as operation:
            if self.size > 1:
                work = dist.all_reduce(total, group=self.cpu_group, async_op=True)
        return PendingAny(total, work, self.size, operation)

    def barrier(self) -> None:
        """Like NCCL's barrier, it returns when every rank's device has done its queued work too."""
        if self.size > 1 and self.device.type != "cpu":
            wait_for_stream(self.device)
        self.all_gather_object("wait_for_everyone", None)

    def all_reduce(self, tensor: torch.Tensor, reduction: str = "sum", via_device: bool = False) -> torch.Tensor:
        """Replace `tensor`, in place, by its `sum`, `max` or `min` over the ranks."""
        if self.size > 1:
            travelling, group = self._route(tensor, via_device)
            with self._entering("all_reduce", group=group):
                dist.all_reduce(travelling, getattr(dist.ReduceOp, reduction.upper()), group=group)
            _copy_back(tensor, travelling)
        return tensor

    def broadcast(self, tensor: torch.Tensor, source: int = 0, via_device: bool = False) -> torch.Tensor:
        """Replace `tensor`, in place, by that of rank `source`."""
        if self.size > 1:
            travelling, group = self._route(tensor, via_device)
            with self._entering(f"broadcast from {source}", group=group):
                dist.broadcast(as_bytes(travelling), group=group, group_src=source)
            _copy_back(tensor, travelling)
        return tensor

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> dist.Work:
        """Begin a `broadcast` of a tensor that fills one block of memory, and is laid out alike on all."""
        group = self.cpu_group if tensor.is_cpu else self.device_group
        with self._entering(f"broadcast from {source}", group=group):
            work: dist.Work = dist.broadcast(as_bytes(tensor.detach()), group=group, group_src=source, async_op=True)
        return work

    def all_gather(self, tensor: torch.Tensor, via_device: bool = False) -> torch.Tensor:
        """Every rank's tensor, stacked in rank order. The shapes must be equal."""
        travelling, group = self._route(tensor, via_device)
        stacked = travelling.new_empty((self.size, *tensor.shape))
        if self.size == 1:
            stacked[0] = travelling
        elif tensor.numel():
            parts = list(as_bytes(stacked).view(self.size, -1))
            with self._entering("all_gather", group=group):
                dist.all_gather(parts, as_bytes(travelling), group=group)
        return stacked.to(tensor.device)

    def all_to_all(self, tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send `sent[rank]` of the tensor's rows to each rank in turn, and get `received[rank]` rows from it."""
        travelling, group = self._route(tensor, via_device=True)
        arrived = travelling.new_empty((sum(received), *tensor.shape[1:]))
        with self._entering("all_to_all", "an all-to-all", group):
            dist.all_to_all_single(arrived, travelling, received, sent, group=group)
        return arrived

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

    def _entering(
        self, kind: str, label: str | None = None, group: dist.ProcessGroup | None = None
    ) -> collective_log.Operation:
        """Tells the watchdog. Both groups have one log, so that it shows ranks that wait on different groups."""
        if group is not None and group is not self.cpu_group:
            kind += " on the device"
        return collective_log.Operation(self.cpu_group.group_name if self.cpu_group else None, kind, label)

    def _route(self, tensor: torch.Tensor, via_device: bool) -> tuple[torch.Tensor, dist.ProcessGroup | None]:
        tensor = as_block(tensor)
        if tensor.is_cpu and not via_device and self.cpu_group is not self.device_group:
            return tensor, self.cpu_group
        return tensor.to(self.device), self.device_group


@dataclass(frozen=True)
class PendingAny:
    total: torch.Tensor
    work: dist.Work | None
    size: int
    operation: collective_log.Operation

    def result(self) -> bool:
        """Wait for the other ranks, and say whether the condition held on any."""
        if self.work is not None:
            with self.operation:
                self.work.wait()
        present, holders = divmod(int(self.total), _ONE_RANK)
        if present != self.size:
            raise CollectiveError(
                "The ranks are in different operations: some agree on a condition, as in check_trigger, and others "
                f"reduce. {_SAME_ORDER}"
            )
        return holders > 0


def describe_by_rank(values: list[Any] | dict[int, Any]) -> str:
    """Text such as "(2, 3) on rank 0; (3, 2) on ranks 1, 2", short however many ranks there are."""
    ranks: dict[str, list[str]] = {}
    for rank, value in values.items() if isinstance(values, dict) else enumerate(values):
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


def carries_cpu_tensors(group: dist.ProcessGroup) -> bool:
    return any(name in dist.get_backend(group) for name in ("gloo", "mpi", "fake"))


def _copy_back(tensor: torch.Tensor, travelled: torch.Tensor) -> None:
    if travelled.device != tensor.device or travelled.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(travelled)
