"""Fetching the next offloaded layer while this one computes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import mmap
import sys
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline._internal.bigmodel.mmap_tensors import is_mapped
from paceline._internal.runtime import transfers
from paceline._internal.runtime.pinned_memory import pin_in_place

# Linux reads no more than its read-ahead window for one piece of advice, and this is that window's default.
_ADVICE_BYTES = 128 * 1024
_STEPS_PER_LOOK = 8  # While read-ahead rests. Each look is a system call.


@dataclass(eq=False)
class PrefetchStep:
    """The offloaded tensors of one module, each with the dtype in which it is used."""

    tensors: list[tuple[Tensor, torch.dtype]]
    is_read_whole: bool = True
    next: PrefetchStep | None = None
    ends_call: bool = False

    @functools.cached_property
    def size(self) -> int:
        return sum(tensor.numel() * dtype.itemsize for tensor, dtype in self.tensors)


class _Fetch(NamedTuple):
    upload: transfers.Upload
    copies: dict[int, Tensor]

    def join(self) -> dict[int, Tensor]:
        self.upload.join()
        return self.copies


class ReadAhead:
    """Asks the system for the pages of coming steps. It rests while the process reads nothing from disk."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "paceline-read-ahead")
        self._asked: set[PrefetchStep] = set()
        self._reads_seen = -1
        self._steps_seen = self._steps_to_rest = 0

    def is_needed(self, steps_per_forward: int) -> bool:
        self._steps_seen += 1
        if self._steps_to_rest == 0 and self._steps_seen % _STEPS_PER_LOOK != 1:
            return False
        reads = _disk_reads()
        if reads != self._reads_seen:
            self._reads_seen, self._steps_to_rest = reads, steps_per_forward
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
            with contextlib.suppress(RuntimeError):  # The main thread has ended.
                self._worker.submit(_advise, tensors)


class Uploader:
    """Keeps the coming steps on their way to an accelerator.

    Between two calls of the model a script may change its offloaded weights. So nothing is fetched past the end of the
    outermost call, and that call returns only when the device has read the weights, though it may still be computing.
    """

    def __init__(self, link: transfers.Link, steps: Iterable[PrefetchStep]) -> None:
        self._link = link
        self._to_pin = [tensor for step in steps for tensor, dtype in step.tensors if _is_worth_pinning(tensor, dtype)]
        self._outermost: dict[int, nn.Module] = {}  # By thread.
        self._last: PrefetchStep | None = None
        self.pending: dict[PrefetchStep, _Fetch] = {}

    def begin(self, module: nn.Module) -> None:
        if self._to_pin:  # Not at dispatch, when the code that loaded the weights may still hold them.
            tensors, self._to_pin = self._to_pin, []
            pin_in_place(tensors, self._link.device)
        # A call that raised an error never ended, so the same module may begin again.
        if self._outermost.setdefault(threading.get_ident(), module) is module:
            self._last = None
            self._keep([])

    def end(self, module: nn.Module) -> None:
        if self._outermost.get(threading.get_ident()) is module:
            del self._outermost[threading.get_ident()]
            if self._last is not None:
                self._last.ends_call = True
            self._keep([])
            self._link.side_stream.synchronize()

    def arrive(self, step: PrefetchStep, coming: list[PrefetchStep]) -> dict[int, Tensor]:
        if self._last is not None:
            self._last.ends_call = False
        self._last, wanted = step, [step]
        for each in coming:
            if wanted[-1].ends_call:
                break
            wanted.append(each)
        self._keep(wanted)
        return self.pending.pop(step).join()

    def _keep(self, steps: list[PrefetchStep]) -> None:
        """Have these steps on their way, and no others."""
        for step in self.pending.keys() - steps:
            self.pending.pop(step).upload.cancel()
        for step in steps:
            if step not in self.pending:
                upload = transfers.Upload(self._link)
                copies = {id(tensor): upload.add(tensor, dtype) for tensor, dtype in step.tensors}
                self.pending[step] = _Fetch(upload, copies)


class Prefetcher:
    """Expects each step to be followed by what followed it last time, and at first by the next in the model.

    Args:
        steps: By the hook that loads each.
        room: Bytes that the running step and the fetched ones may take together.
    """

    def __init__(self, steps: Mapping[Any, PrefetchStep], device: torch.device, room: int) -> None:
        for step, following in itertools.pairwise(steps.values()):
            step.next = following
        self.steps, self.room = steps, room
        self._last: PrefetchStep | None = None
        on_disk = any(is_mapped(tensor) for step in steps.values() for tensor, _ in step.tensors)
        self.read_ahead = ReadAhead() if on_disk and hasattr(mmap, "MADV_WILLNEED") else None
        link = transfers.link_to(device)
        self.uploader = None if link is None else Uploader(link, steps.values())

    def arrive(self, hook: object) -> dict[int, Tensor]:
        """The hook's module is about to run. Returns its tensors on the device, by the `id` of their sources."""
        step = self.steps[hook]
        if self._last is not None and self._last is not step:
            self._last.next = step
        self._last = step
        if self.read_ahead is not None and self.read_ahead.is_needed(len(self.steps)):
            # The page cache is the system's to reclaim, so the running step takes none of the room.
            self.read_ahead.ask([step, *(_coming(step, self.room) or filter(None, [step.next]))])
        return {} if self.uploader is None else self.uploader.arrive(step, _coming(step, self.room - step.size))

    def peek(self, hook: object) -> dict[int, Tensor]:
        """The same, if they are on their way already, for a module that is not about to run."""
        fetch = self.uploader.pending.get(self.steps[hook]) if self.uploader is not None else None
        return {} if fetch is None else fetch.join()


def _coming(step: PrefetchStep, room: int) -> list[PrefetchStep]:
    coming: dict[PrefetchStep, None] = {}
    following = step.next
    while following is not None and following is not step and following not in coming and following.size <= room:
        coming[following] = None
        room -= following.size
        following = following.next
    return list(coming)


def _is_worth_pinning(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.nbytes > transfers.SMALL_BYTES and tensor.dtype == dtype and not is_mapped(tensor)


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
