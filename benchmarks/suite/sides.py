"""One library's part in a comparison: processes that wait for their turns, or a command that runs at each."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Listener
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
SECONDS_FOR_A_TURN = 300


class SideError(Exception):
    """A side has failed. The text is the end of its output."""


class Turn(NamedTuple):
    seconds: float
    result: list | None
    peak_bytes: int
    bytes_per_unit: int = 0


@dataclass
class Job:
    """Paceline's is started by its launcher. The others use torchrun: Accelerate's starts one CPU process only."""

    library: str
    options: dict = field(default_factory=dict)
    flags: tuple = ()
    checkout: Path = ROOT

    @contextlib.contextmanager
    def started(self, benchmark, ranks, folder, env):
        paths = [str(self.checkout / "src"), str(ROOT), env.get("PYTHONPATH")]
        env = env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        if self.library == "torch" and "ACCELERATE_USE_CPU" in env:
            env["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # Part of tuning by hand.
        with Listener() as listener, tempfile.TemporaryFile() as log:
            command = [*self._launcher(ranks), "-m", "benchmarks.suite.worker", listener.address]
            command += [benchmark.function, self.library, json.dumps(benchmark.options | self.options)]
            launcher = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
            try:
                running = _RunningJob(launcher, listener, ranks, log)
                yield running
                running.finish()
            finally:
                _end(launcher)

    def _launcher(self, ranks):
        if self.library == "paceline":
            return [sys.executable, "-m", "paceline", "launch", f"--num_processes={ranks}", *self.flags]
        if ranks == 1:
            return [sys.executable]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return [*torchrun, f"--nproc-per-node={ranks}"]


class _RunningJob:
    def __init__(self, launcher, listener, ranks, log):
        self._launcher, self._listener, self._count, self._log = launcher, listener, ranks, log
        self._ranks = []

    def wait_until_ready(self):
        with self._explaining_failure():
            self._ranks = _accept(self._listener, self._count, self._launcher)
            self._answers()

    def take_turn(self, number):
        with self._explaining_failure():
            for rank in self._ranks:
                rank.send(number)
            seconds, results, peaks, sizes = zip(*self._answers(), strict=True)
            self._answers()  # The next side starts only when this one is idle again.
        joined = None if results[0] is None else [number for result in results for number in result]
        return Turn(max(seconds), joined, max(peaks), sizes[0])

    def finish(self):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            for rank in self._ranks:
                rank.send(None)
            self._launcher.wait(60)

    def _answers(self):
        if not all(rank.poll(SECONDS_FOR_A_TURN) for rank in self._ranks):
            raise TimeoutError(f"No answer in {SECONDS_FOR_A_TURN} s.")
        return [rank.recv() for rank in self._ranks]

    @contextlib.contextmanager
    def _explaining_failure(self):
        try:
            yield
        except (EOFError, OSError) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._launcher.wait(5)  # For its traceback.
            _end(self._launcher)
            self._log.seek(0)
            raise SideError(f"{self._log.read().decode(errors='replace')[-1500:]}{error}".rstrip()) from error


@dataclass
class Command:
    """A program from this environment, with a script of one line if there is one. It must print `expected`."""

    arguments: str
    expected: str
    script: str = ""

    @contextlib.contextmanager
    def started(self, benchmark, ranks, folder, env):
        program, *arguments = self.arguments.split()
        if self.script:
            arguments.append(folder / f"script_{id(self)}.py")
            arguments[-1].write_text(self.script)
        command = [PROGRAMS / program, *arguments]
        yield SimpleNamespace(wait_until_ready=lambda: None, take_turn=lambda _: self._run(command, folder, env))

    def _run(self, command, folder, env):
        if not command[0].exists():
            raise SideError(f"{command[0]} is not installed.")
        started = time.perf_counter()
        with subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
            output = child.stdout.read().decode()
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if status or self.expected not in output:
            raise SideError(output)
        return Turn(seconds, None, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def _accept(listener, ranks, launcher):
    """The connections in rank order."""
    connections = []
    waiter = threading.Thread(target=lambda: connections.extend(listener.accept() for _ in range(ranks)))
    waiter.daemon = True
    waiter.start()
    while waiter.is_alive():
        waiter.join(0.1)
        if launcher.poll() is not None:
            raise EOFError
    return sorted(connections, key=lambda connection: connection.recv())


def _end(launcher):
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()
