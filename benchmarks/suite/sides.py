"""One library's part in a comparison: processes that wait for their turns, or a command that runs at each."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Listener
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(sys.executable).parent
SECONDS_FOR_A_TURN = 600


class Turn(NamedTuple):
    seconds: float
    result: list
    peak_bytes: int


@dataclass
class Job:
    """Paceline's is started by its launcher. The others use torchrun: Accelerate's starts one CPU process only."""

    library: str
    options: dict = field(default_factory=dict)
    flags: tuple = ()

    @contextlib.contextmanager
    def started(self, work, processes, folder, env):
        address, log = str(folder / f"{id(self)}.socket"), folder / f"{id(self)}.log"
        options = json.dumps(work.options | self.options)
        command = [*self._launcher(processes), "-m", "benchmarks.suite.worker"]
        command += [address, work.function, self.library, options]
        if self.library == "torch" and "ACCELERATE_USE_CPU" in env:
            env = env | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # Part of tuning by hand.
        with Listener(address) as listener, log.open("w") as output:
            launcher = subprocess.Popen(command, env=env, cwd=folder, stdout=output, stderr=output)
            try:
                ranks = _accept(listener, processes, launcher)
                _answers(ranks)
                yield lambda number: _take_turn(ranks, number)
                for rank in ranks:
                    rank.send(None)
                launcher.wait(SECONDS_FOR_A_TURN)
            except (EOFError, OSError) as error:
                raise SystemExit(f"{self.library} failed in {work.name}:\n{log.read_text()[-4000:]}") from error
            finally:
                _end(launcher)

    def _launcher(self, processes):
        if self.library == "paceline":
            return [sys.executable, "-m", "paceline", "launch", f"--num_processes={processes}", *self.flags]
        if processes == 1:
            return [sys.executable]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return [*torchrun, f"--nproc-per-node={processes}"]


@dataclass
class Command:
    """A program from this environment, with a script of one line if there is one. It must print `expected`."""

    arguments: str
    expected: str
    script: str = ""

    @contextlib.contextmanager
    def started(self, work, processes, folder, env):
        program, *arguments = self.arguments.split()
        if self.script:
            arguments.append(folder / f"script_{id(self)}.py")
            arguments[-1].write_text(self.script)
        yield lambda number: self._run([PROGRAMS / program, *arguments], folder, env)

    def _run(self, command, folder, env):
        started = time.perf_counter()
        with subprocess.Popen(command, env=env, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
            output = child.stdout.read().decode()
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if status or self.expected not in output:
            raise SystemExit(f"{self.arguments} failed:\n{output}")
        return Turn(seconds, [], usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def _accept(listener, processes, launcher):
    """The connections in rank order."""
    connections = []
    waiter = threading.Thread(target=lambda: connections.extend(listener.accept() for _ in range(processes)))
    waiter.daemon = True
    waiter.start()
    while waiter.is_alive():
        waiter.join(0.1)
        if launcher.poll() is not None:
            raise EOFError
    return sorted(connections, key=lambda connection: connection.recv())


def _answers(ranks):
    if not all(rank.poll(SECONDS_FOR_A_TURN) for rank in ranks):
        raise TimeoutError
    return [rank.recv() for rank in ranks]


def _take_turn(ranks, number):
    for rank in ranks:
        rank.send(number)
    seconds, results, peaks = zip(*_answers(ranks), strict=True)
    _answers(ranks)  # The next side starts only when this one is idle again.
    return Turn(max(seconds), [number for result in results for number in result], max(peaks))


def _end(launcher):
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        launcher.wait()
