"""The processes behind `tests.support.harness.Cases`.

Importing torch and transformers takes far longer than most cases, so a server imports them once. For each launch it
forks a supervisor, which imports the test module and forks the ranks. CUDA does not survive a fork, and an import may
start it, so for a spawned launch the supervisor imports nothing, and each rank is a new interpreter.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from tests.support.ranks import load_cases, run_cases, show_stacks_on_trouble


@contextlib.contextmanager
def imports_for_good():
    """A collection in a forked process would visit, and so copy, every page that the imports have filled."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def serve(*preloads):
    """Answers each request's path with the supervisor's process id, and then an empty line when it has ended."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with imports_for_good():
        for name in preloads:
            module = importlib.import_module(name)
            if name == "paceline":
                module.install()
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            answers.close()
            return launch(line.strip(), **json.loads(Path(line.strip()).read_text()))
        print(child, file=answers)
        os.waitpid(child, 0)
        print(file=answers)
    os._exit(0)


def launch(request, file, folder, names, env, ranks, spawn, library, **_):
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
    os.dup2(1, 2)
    os.environ.clear()
    os.environ.update(env | ranks[0])
    with imports_for_good():
        functions = None if spawn else load_cases(file)
    rank = fork_ranks(len(ranks), Path(folder))
    os.environ.update(ranks[rank])
    if spawn:
        os.execv(sys.executable, [sys.executable, "-u", "-m", "tests.support.ranks", request])
    show_stacks_on_trouble(folder, rank)
    sys.modules["torch"].seed()
    importlib.import_module("numpy.random").seed()
    run_cases(functions, names, folder, rank, library)


def fork_ranks(processes, folder):
    """Returns in each rank. The supervisor stays, and writes down how the ranks have exited."""
    ranks = {}
    for rank in range(processes):
        if (pid := os.fork()) == 0:
            return rank
        ranks[pid] = rank
    signal.signal(signal.SIGUSR2, lambda *_: [os.kill(pid, signal.SIGUSR2) for pid in ranks])
    while ranks:
        pid, status = os.wait()
        if pid in ranks:
            rank = ranks.pop(pid)
            (folder / f"exit.{rank}").write_text(str(os.waitstatus_to_exitcode(status)))
            if status:
                time.sleep(1)  # For the others to report what they saw of it.
                for pid in ranks:
                    os.kill(pid, signal.SIGKILL)
                break
    os._exit(0)


if __name__ == "__main__":
    serve(*sys.argv[1:])
