"""Fetching the next offloaded layer while this one computes."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline._internal.bigmodel.mmap_tensors import is_mapped

# Linux reads no more than its read-ahead window for one piece of advice, and this is that window's default.
_ADVICE_BYTES = 128 * 1024
_STEPS_PER_LOOK = 8  # While read-ahead rests. Each look is a system call.
_DEVICES_WITH_STREAMS = ("cuda", "xpu")


@dataclass(eq=False)
class PrefetchStep:
    """The offloaded tensors of one module, each with the dtype in which it is used."""

    tensors: list[tuple[Tensor, torch.dtype]]
    is_read_whole: bool = True
    next: PrefetchStep | None = None

    @functools.cached_property
    def size(self) -> int:
        return sum(tensor.numel() * dtype.itemsize for tensor, dtype in self.tensors)


class ReadAhead:
    """Asks the system for the pages of coming steps. It rests while the process reads nothing from disk."""

    def __init__(self, worker: ThreadPoolExecutor) -> None:
        self._worker = worker
        self._asked: set[PrefetchStep] = set()
        self._reads_seen = -1
        self._steps_seen = self._steps_to_rest = 0

    def is_needed(self, pass_length: int) -> bool:
        self._steps_seen += 1
        if self._steps_to_rest == 0 and self._steps_seen % _STEPS_PER_LOOK != 1:
            return False
        reads = _disk_reads()
        if reads != self._reads_seen:
            self._reads_seen, self._steps_to_rest = reads, pass_length
        elif self._steps_to_rest == 0:
            self._asked.clear()
            return False
        self._steps_to_rest -= 1
        return True

    def ask(self, steps: list[PrefetchStep]) -> None:
        new = [step for step in steps if step.is_read_whole and step not in self._asked]
        self._asked = set(steps)
        tensors = [tensor for step in new for tensor, _ in step.tensors if is_mapped(tensor)]
        if tensors:
            self._worker.submit(_advise, tensors)


class Stager:
    """Copies coming steps to an accelerator, through pinned memory and on a stream of its own."""

    def __init__(self, worker: ThreadPoolExecutor, device: torch.device) -> None:
        self._worker, self._device = worker, device
        self._api: Any = torch.get_device_module(device)
        self._stream = self._api.Stream(device)
        self.pending: dict[PrefetchStep, Future[tuple[list[Tensor], Any]]] = {}

    def take(self, step: PrefetchStep) -> dict[int, Tensor]:
        """The step's copies, by the `id` of their sources. The current stream waits for them."""
        if step not in self.pending:
            return {}
        copies, copied = self.pending.pop(step).result()
        stream = self._api.current_stream(self._device)
        copied.wait(stream)
        if self._device.type != "cpu":
            for each in copies:
                each.record_stream(stream)
        return {id(source): each for (source, _), each in zip(step.tensors, copies, strict=True)}

    def keep(self, steps: list[PrefetchStep]) -> None:
        """Have these steps on their way, and no others."""
        for step in self.pending.keys() - steps:
            self.pending.pop(step).cancel()
        for step in steps:
            if step not in self.pending:
                earlier_work = self._api.Event()
                earlier_work.record(self._api.current_stream(self._device))
                self.pending[step] = self._worker.submit(self._copy, step, earlier_work)

    def _copy(self, step: PrefetchStep, earlier_work: Any) -> tuple[list[Tensor], Any]:
        pin = self._device.type != "cpu"
        if pin:
            self._api.set_device(self._device)
        # torch's allocator reuses a pinned buffer once the copy from it is done.
        pinned = [torch.empty_like(each, dtype=dtype, pin_memory=pin).copy_(each) for each, dtype in step.tensors]
        # Earlier layers hold their memory until they have run, and the host may be far ahead of the device.
        earlier_work.synchronize()
        with self._api.stream(self._stream):
            copies = [each.to(self._device, non_blocking=True) for each in pinned]
            copied = self._api.Event()
            copied.record(self._stream)
        return copies, copied


class Prefetcher:
    """Expects each step to be followed by what followed it last time, and at first by the next in the model.

    Args:
        room: Bytes that the running step and the fetched ones may take together.
    """

    def __init__(self, steps: list[PrefetchStep], device: torch.device, room: int) -> None:
        for step, following in itertools.pairwise(steps):
            step.next = following
        self.room, self._count = room, len(steps)
        self._last: PrefetchStep | None = None
        on_disk = any(is_mapped(tensor) for step in steps for tensor, _ in step.tensors)
        can_advise = hasattr(mmap, "MADV_WILLNEED")
        self.read_ahead = ReadAhead(_worker("read-ahead")) if on_disk and can_advise else None
        self.stager = Stager(_worker("stager"), device) if device.type in _DEVICES_WITH_STREAMS else None

    def arrive(self, step: PrefetchStep) -> dict[int, Tensor]:
        """`step` is about to run. Returns the copies that are ready for it, by the `id` of their sources."""
        if self._last is not None and self._last is not step:
            self._last.next = step
        self._last = step
        if self.read_ahead is not None and self.read_ahead.is_needed(self._count):
            # The page cache is the system's to reclaim, so the running step takes none of the room.
            self.read_ahead.ask([step, *(self._coming(step, self.room) or filter(None, [step.next]))])
        if self.stager is None:
            return {}
        ready = self.stager.take(step)
        self.stager.keep(self._coming(step, self.room - step.size))
        return ready

    def _coming(self, step: PrefetchStep, room: int) -> list[PrefetchStep]:
        coming: dict[PrefetchStep, None] = {}
        following = step.next
        while following is not None and following is not step and following not in coming and following.size <= room:
            coming[following] = None
            room -= following.size
            following = following.next
        return list(coming)


def _worker(name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, f"paceline-{name}")


def _disk_reads() -> int:
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def _advise(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        start, end = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, tensor.data_ptr() + tensor.nbytes
        piece = _ADVICE_BYTES if sys.platform == "linux" else max(end - start, 1)
        for address in range(start, end, piece):
            _madvise()(address, min(piece, end - address), mmap.MADV_WILLNEED)
