"""Waiting for turns and timing them, in a side's own processes."""

import contextlib
import os
import resource
import sys
import time

import torch


class Turns:
    """Iterate to wait for each turn. In a turn, run the work under `timing()`, and then `report` what it computed."""

    def __init__(self, connection):
        self._connection = connection
        self._started = self._seconds = 0.0
        self.rank = int(os.environ.get("RANK", 0))
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self._connection.send(self.rank)

    def __iter__(self):
        return iter(self.wait, None)

    def wait(self):
        """The number of the next turn, or None after the last."""
        self._connection.send("ready")
        return self._connection.recv()

    def start(self):
        _wait_for_device()
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        self._started = time.perf_counter()

    def stop(self):
        _wait_for_device()
        self._seconds = time.perf_counter() - self._started

    @contextlib.contextmanager
    def timing(self):
        self.start()
        yield
        self.stop()

    def report(self, *numbers, size=0):
        """`numbers` are compared between the sides that give any. `size` is the bytes that one unit of work moves."""
        self._connection.send((self._seconds, [float(number) for number in numbers] or None, _peak_bytes(), size))


def _uses_gpu():
    return "ACCELERATE_USE_CPU" not in os.environ


def _wait_for_device():
    if _uses_gpu():
        torch.accelerator.synchronize()


def _peak_bytes():
    if _uses_gpu():
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
