"""A small process that ends the workers if the launcher dies without a chance to, as after `kill -9`.

It runs this file by its path, and imports nothing of Paceline's.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable


class OrphanReaper:
    def __init__(self, folder: str) -> None:
        """`folder` is removed after the workers."""
        self._process = None
        if os.name == "posix":
            command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), folder]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def set_workers(self, workers: Iterable[int]) -> None:
        """Name the workers, in place of the earlier ones."""
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(" ".join(map(str, workers)).encode() + b"\n")

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()


def kill_with_children(worker: int) -> None:
    """Each worker leads a process group, which holds its loader's processes too."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(worker, signal.SIGKILL)
        else:
            os.kill(worker, signal.SIGTERM)


def _wait_and_reap(launcher: int, folder: str) -> None:
    received = b"\n"
    while True:
        if select.select([0], [], [], 0.5)[0]:
            if not (data := os.read(0, 65536)):
                break
            received += data
        elif os.getppid() != launcher:  # Forked workers hold the pipe open.
            break
    for worker in received.split(b"\n")[-2].split():
        kill_with_children(int(worker))
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _wait_and_reap(int(sys.argv[1]), sys.argv[2])
