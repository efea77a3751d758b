"""Copies between the host and an accelerator that run at the link's speed, and for which the host does not wait.

A copy is asynchronous only if its host side is pinned. `Upload` copies to the device, and `Download` from it. Both
order their copies with events, and neither lets memory be read, reused or freed while a copy still needs it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline._internal.core.resources import usable_cores
from paceline._internal.runtime.environments.detect import detect_local_size

SMALL_BYTES = 2**20  # Up to this size a tensor is not worth a thread, or pinned memory of its own.
_BUFFER_BYTES = 16 * 2**20  # A power of two, since torch's pinned allocator rounds up to one.
_MOST_THREADS = 8
_MOST_SNAPSHOT_BYTES = 2**30
_DEVICES_WITH_STREAMS = ("cuda", "xpu")
_STREAM_PRIORITIES, _STREAMS_PER_PRIORITY = (0, -1, -2, -3), 32  # See c10/cuda/CUDAStream.h.
_links: dict[torch.device, Link] = {}


def link_to(device: torch.device) -> Link | None:
    """The process's one link to this device, or None for a device without streams."""
    if device.type not in _DEVICES_WITH_STREAMS:
        return None
    if device.index is None and device.type != "cpu":
        device = torch.device(device.type, torch.accelerator.current_device_index())
    return _links.get(device) or _links.setdefault(device, Link(device))


def is_dense_on_host(tensor: Any) -> bool:
    """Whether copying the tensor's bytes is all that `to` would do."""
    return _is_dense(tensor) and tensor.is_cpu


def copy_to(source: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`source.to(device, dtype, copy=True)`. Streams other than the current one need `wait_for_uploads`."""
    if _link_for_buffers(source, device) is None:
        return source.to(device, dtype, copy=True)
    return copy_into(torch.empty_like(source, dtype=dtype, device=device), source)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, in the same way."""
    link = _link_for_buffers(source, target.device)
    if link is None or not _is_dense(target) or target.shape != source.shape or not _has_no_gaps(target):
        return target.copy_(source)
    upload = Upload(link)
    upload.add_into(target, source)
    upload.join()
    return target


def wait_for_uploads() -> None:
    for link in list(_links.values()):
        link.side_stream.synchronize()


@contextlib.contextmanager
def staged_copies(device: torch.device) -> Iterator[None]:
    """In this block the copies that `load_state_dict` makes to the device go through the pinned buffers."""
    with contextlib.nullcontext() if link_to(device) is None else _StagedCopies():
        yield
    wait_for_uploads()


class _StagedCopies(TorchFunctionMode):
    """It replaces only the calls, so a module or an optimizer still decides what goes where."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.copy_ and len(args) == 2 and not kwargs and not torch.is_grad_enabled():
            if type(args[0]) in (Tensor, nn.Parameter) and is_dense_on_host(args[1]):
                copy_into(args[0].detach(), args[1])
                return args[0]
        elif func is Tensor.to and len(args) == 1 and kwargs.keys() == {"device", "dtype"}:
            source, device = args[0], kwargs["device"]
            if isinstance(device, torch.device) and _link_for_buffers(source, device):
                return copy_to(source, device, kwargs["dtype"] or source.dtype)
        return func(*args, **kwargs)


class Link:
    """What all transfers with one device have in common: a side stream, pinned buffers, and threads that fill them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.api: Any = torch.get_device_module(device)
        self.side_stream = self.api.Stream(device)
        self.threads = max(2, min(_MOST_THREADS, usable_cores() // detect_local_size()))
        # A new thread's current device is the first one, on which it must not create a context.
        self.workers = ThreadPoolExecutor(self.threads, "paceline-upload", self.api.set_device, (device,))
        # Each buffer comes with the event after its last copy. A thread fills one while the device reads another.
        self._buffers: queue.SimpleQueue[tuple[Tensor | None, Any]] = queue.SimpleQueue()
        for _ in range(2 * self.threads):
            self._buffers.put((None, None))
        self._snapshots: deque[tuple[Any, int]] = deque()
        self._snapshot_bytes, self._snapshot_lock = 0, threading.Lock()

    def send(self, pairs: list[tuple[Tensor, Tensor]], after: Any) -> Any:
        """Queue copies, each to a target from a source, behind an event. Returns the event that follows them."""
        # Without the first guard, leaving the second would create a context on the thread's current device.
        with self.api.device(self.device), self.api.stream(self.side_stream):
            self.side_stream.wait_event(after)
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            return self.side_stream.record_event()

    def send_through_buffer(self, target: Tensor, source: Tensor, after: Any) -> Any:
        """`send` for a flat tensor that fits a buffer. The source has been read when this returns."""
        buffer, copied = self._buffers.get()
        try:
            if copied is not None:
                copied.synchronize()
            if buffer is None:
                buffer = _empty_pinned([_BUFFER_BYTES], [1], torch.uint8)
            staged = buffer[: target.nbytes].view(target.dtype)
            if source.dtype == target.dtype:  # `copy_` would start a team of OpenMP threads in each of ours.
                ctypes.memmove(staged.data_ptr(), source.data_ptr(), source.nbytes)
            else:
                staged.copy_(source)
            copied = self.send([(target, staged)], after)
        finally:
            self._buffers.put((buffer, copied))
        return copied

    def send_snapshots(self, pairs: list[tuple[Tensor, Tensor]], after: Any) -> Any:
        """`send` for sources from torch's pinned allocator, which reuses their memory only when the copy is done."""
        copied, sent = self.send(pairs, after), sum(source.nbytes for _, source in pairs)
        with self._snapshot_lock:
            # That allocator keeps what it has, so a host that is far ahead of the device must not keep it growing.
            while self._snapshots and (self._snapshot_bytes > _MOST_SNAPSHOT_BYTES or self._snapshots[0][0].query()):
                oldest, size = self._snapshots.popleft()
                oldest.synchronize()
                self._snapshot_bytes -= size
            self._snapshots.append((copied, sent))
            self._snapshot_bytes += sent
        return copied

    @functools.cached_property
    def all_streams(self) -> set[Any] | None:
        """Every stream that torch can hand out for this device, or None if they cannot be listed."""
        if self.device.type == "xpu" or torch.version.hip:  # ROCm creates streams on demand, and many slow it down.
            return None
        streams = {self.api.default_stream(self.device)}
        for priority in _STREAM_PRIORITIES:  # Each has a fixed pool, whose streams are handed out in turn.
            pool = {self.api.Stream(self.device, priority) for _ in range(2 * _STREAMS_PER_PRIORITY)}
            if len(pool) > _STREAMS_PER_PRIORITY:
                return None
            streams |= pool
        return streams


class Upload:
    """Tensors on their way to the device. They may be used after `join`.

    Their memory is allocated on the current stream, and the side stream waits for that stream before it writes there.
    So freed memory is reused at once, in stream order, and a host that runs ahead takes no more of it.
    """

    def __init__(self, link: Link) -> None:
        self._targets: list[Tensor] = []
        self._copied: list[Any] = []
        self._tasks: list[Future[None]] = []
        # A thread keeps a task's arguments for a while after the task is done or cancelled. They hold no device
        # memory if the task takes its chunk from here.
        self._chunks: deque[Callable[[], None]] = deque()
        self._snapshots: list[tuple[Tensor, Tensor]] = []
        self._is_awaited = False  # By the stream that allocates.
        self._link, self._stream = link, link.api.current_stream(link.device)

    def add(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """The source is read at some time before `join` returns or, if it is pinned, before the side stream is idle."""
        target = torch.empty_like(source, dtype=dtype, device=self._link.device)
        self.add_into(target, source)
        return target

    def add_into(self, target: Tensor, source: Tensor) -> None:
        """`add`, for a target without gaps that exists already."""
        is_free, dtype = self._claim(target), target.dtype
        if source.dtype == dtype and source.stride() == target.stride() and source.is_pinned():
            self._copied.append(self._link.send([(target, source)], is_free))
        elif target.nbytes <= SMALL_BYTES:
            self._copied.append(self._link.send_snapshots([(target, _snapshot(target, source))], is_free))
        else:
            if source.stride() != target.stride():
                source = torch.empty_like(target, device="cpu").copy_(source)
            size = min(_BUFFER_BYTES, max(SMALL_BYTES, -(-target.nbytes // self._link.threads)))
            length = -(-size // dtype.itemsize)
            chunks = (each.as_strided([each.numel()], [1]).split(length) for each in (target, source))
            for target_chunk, source_chunk in zip(*chunks, strict=True):
                self._chunks.append(functools.partial(self._send, target_chunk, source_chunk, is_free))
                try:
                    self._tasks.append(self._link.workers.submit(_call_next, self._chunks))
                except RuntimeError:  # Pools take no work once the main thread has ended, though others may go on.
                    _call_next(self._chunks)

    def add_snapshot(self, source: Tensor) -> Tensor:
        """The source is read before this returns. Snapshots leave together, at `flush` or `join`."""
        target = torch.empty_like(source, device=self._link.device)
        self._snapshots.append((target, _snapshot(target, source)))
        return target

    def flush(self) -> None:
        if self._snapshots:
            pairs, self._snapshots = self._snapshots, []
            self._copied.append(self._link.send_snapshots(pairs, self._claim(*(target for target, _ in pairs))))

    def join(self) -> None:
        """Make the current stream, and not the host, wait for the copies. It may be called again, on any stream."""
        self.flush()
        for task in self._tasks:
            task.result()
        stream = self._link.api.current_stream(self._link.device)
        for each in self._copied:
            stream.wait_event(each)
        if stream == self._stream:
            self._is_awaited = True
        else:
            for target in self._targets:
                target.record_stream(stream)

    def cancel(self) -> None:
        """Afterwards no thread reads a source or holds a target."""
        wait([task for task in self._tasks if not task.cancel()])
        self._chunks.clear()

    def __del__(self) -> None:
        """The targets' memory returns to the stream that allocated it, so that stream must not overtake the copies."""
        for each in () if self._is_awaited else self._copied:
            self._stream.wait_event(each)

    def _claim(self, *targets: Tensor) -> Any:
        """Returns the event after the kernels that used this memory before."""
        self._is_awaited = False
        self._targets += targets
        return self._stream.record_event()

    def _send(self, target: Tensor, source: Tensor, is_free: Any) -> None:
        with torch.inference_mode():  # The mode is per thread, and only in it can every tensor be written to.
            self._copied.append(self._link.send_through_buffer(target, source, is_free))


class Download:
    """Copies from one device into pinned tensors, which may be read after `wait`.

    The copies run on the current stream, and all of torch's other streams wait for them. So they get the values that
    a blocking copy would get, whatever is queued, freed or reused afterwards.
    """

    def __init__(self, link: Link, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        stream = link.api.current_stream(link.device)
        for target, source in pairs:
            # torch would resolve these two on the host, before the values have arrived.
            target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)
        self._link, self._copied = link, stream.record_event()
        for other in link.all_streams or ():
            other.wait_event(self._copied)
        if link.all_streams is None:
            self.wait()

    def wait(self) -> None:
        with self._link.api.device(self._link.device):  # The caller may be a new thread.
            self._copied.synchronize()


def _call_next(calls: deque[Callable[[], None]]) -> None:
    calls.popleft()()


def _is_dense(tensor: Any) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return False
    return not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def _has_no_gaps(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _link_for_buffers(source: Tensor, device: torch.device) -> Link | None:
    """None where torch's own blocking copy is as fast."""
    link = link_to(device) if is_dense_on_host(source) and source.nbytes > SMALL_BYTES else None
    return None if link is None or source.is_pinned() else link


def _snapshot(target: Tensor, source: Tensor) -> Tensor:
    return _empty_pinned(target.shape, target.stride(), target.dtype).copy_(source)


def _empty_pinned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    try:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError:  # A copy from pageable memory is slower, but as safe.
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
