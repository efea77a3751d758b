"""A double of an asynchronous accelerator, which the CPU plays. It is no GPU, and says nothing about speed.

Its streams run nothing until something waits for them, which is the latest that a real device may. So code that reads
a copy too soon, or reuses its source too early, gets wrong values. The threads, buffers and mappings are the real ones.
"""

import contextlib
import threading
from collections import deque
from types import SimpleNamespace

import pytest
import torch

from paceline._internal.runtime import pinned_memory, transfers


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.done + len(stream.queue)

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        if not self.query():
            self.stream.device.note_wait()
        self.stream.run_until(self.position)


class Stream:
    def __init__(self, device):
        self.device, self.queue, self.done = device, deque(), 0

    def launch(self, kernel):
        with self.device.lock:
            self.queue.append(kernel)
            if self is self.device.default and self.device.is_eager:
                self.run_until(self.done + len(self.queue))

    def run_until(self, position):
        with self.device.lock, torch.inference_mode():
            while self.done < position:
                self.queue.popleft()()
                self.done += 1

    def record_event(self):
        with self.device.lock:
            return Event(self)

    def wait_event(self, event):
        self.launch(lambda: event.stream.run_until(event.position))

    def synchronize(self):
        self.record_event().synchronize()


class AsyncDevice:
    """Has the part of `torch.cuda` that Paceline's transfers use.

    Attributes:
        is_eager: The default stream runs at once, so that a real model can compute on it.
        host_waits: How often the thread that made this object has waited for the device.
        registered: The sizes of the ranges that are registered as pinned, by address.
        copies: For each asynchronous copy, its bytes and whether its source is registered.
    """

    def __init__(self, is_eager):
        self.is_eager, self.lock, self.host = is_eager, threading.RLock(), threading.current_thread()
        self.default, self.pools, self._local = Stream(self), {}, threading.local()
        self.host_waits, self.registered, self.copies, self.allocated, self.refuses = 0, {}, [], [], False
        self.is_capturing = False

    def Stream(self, device=None, priority=0):
        pool = self.pools.setdefault(priority, deque(Stream(self) for _ in range(3)))
        pool.rotate()
        return pool[0]

    def default_stream(self, device=None):
        return self.default

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.default)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._local.stream = before

    def synchronize(self, device=None):
        for stream in [self.default, *(each for pool in self.pools.values() for each in pool)]:
            stream.synchronize()

    def device(self, device):
        return contextlib.nullcontext()

    def is_current_stream_capturing(self):
        return self.is_capturing

    def set_device(self, device):
        pass

    def cudart(self):
        def register(address, size, flags):
            self.registered.update({} if self.refuses else {address: size})
            return 2 if self.refuses else 0

        return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=self.registered.pop)

    def note_wait(self):
        self.host_waits += threading.current_thread() is self.host

    def is_registered(self, tensor):
        return any(start <= tensor.data_ptr() < start + size for start, size in self.registered.copy().items())


class _Torch:
    """torch, as the module of transfers sees it."""

    def __init__(self, device):
        self._device = device

    def __getattr__(self, name):
        return getattr(torch, name)

    def get_device_module(self, _):
        return self._device

    def empty_like(self, tensor, **options):
        """Device memory may be reused memory, to which a kernel on the current stream has yet to write."""
        result = torch.empty_like(tensor, **options)
        if isinstance(options["device"], torch.device):
            storage = result.untyped_storage().fill_(255)
            self._device.current_stream().launch(lambda: storage.fill_(255))
        return result

    def empty_strided(self, *layout, pin_memory=False, **options):
        if pin_memory and self._device.refuses:
            raise RuntimeError("CUDA error: out of memory")
        result = torch.empty_strided(*layout, **options)
        self._device.allocated.append(result.nbytes)
        return result


@contextlib.contextmanager
def async_device(is_eager=True):
    """In this block the CPU is an accelerator. Sizes are shrunk, so that small tensors take the paths of large ones."""
    device, copy = AsyncDevice(is_eager), torch.Tensor.copy_

    def copy_later(target, source, non_blocking=False):
        if not non_blocking:
            return copy(target, source)
        device.copies.append((source.nbytes, device.is_registered(source)))
        target_alias, source_alias = target.detach(), source.detach()
        device.current_stream().launch(lambda: copy(target_alias, source_alias))
        return target

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"SMALL_BYTES": 64, "_BUFFER_BYTES": 128, "_links": {}, "torch": _Torch(device)}.items():
            patch.setattr(transfers, name, value)
        patch.setattr(transfers, "_DEVICES_WITH_STREAMS", ("cpu",))
        patch.setattr(pinned_memory, "_cuda_api", lambda _: device)
        patch.setattr(pinned_memory, "_sizes", {})
        patch.setattr(torch.Tensor, "copy_", copy_later)
        patch.setattr(torch.Tensor, "is_pinned", lambda tensor: device.is_registered(tensor))
        patch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        try:
            yield device
        finally:
            for link in transfers._links.values():
                link.workers.shutdown()
