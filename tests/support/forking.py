"""The processes behind `tests.support.harness.Cases`.

Importing torch and transformers takes far longer than most cases, so a server imports them once. For each launch it
forks a child, which imports the test module and forks the ranks.
"""

import faulthandler
import importlib
import importlib.util
import inspect
import json
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path


def serve(library, *preloads):
    """Answers each line of standard input with the child's process id, and then an empty line when it has ended."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if library == "paceline":
        importlib.import_module("paceline").install()
    for name in preloads:
        importlib.import_module(name)
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            answers.close()
            return launch(**json.loads(line))
        print(child, file=answers)
        os.waitpid(child, 0)
        print(file=answers)
    os._exit(0)


def launch(file, folder, names, env):
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
    os.dup2(1, 2)
    os.environ.clear()
    os.environ.update(env)
    spec = importlib.util.spec_from_file_location("cases_module", file)
    module = sys.modules["cases_module"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    functions = {k: v for each in vars(module).values() if hasattr(each, "outcomes") for k, v in each.functions.items()}
    rank = fork_ranks(int(env.get("WORLD_SIZE", "1")))
    for name in names:
        run_case(functions[name], Path(folder) / name, rank)


def fork_ranks(processes):
    """Returns in each rank."""
    ranks = []
    for rank in range(processes):
        ranks.append(os.fork())
        if ranks[-1] == 0:
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR2)
            if processes > 1:
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            sys.modules["torch"].seed()
            importlib.import_module("numpy.random").seed()
            return rank
    signal.signal(signal.SIGUSR2, lambda *_: [os.kill(pid, signal.SIGUSR2) for pid in ranks])
    while ranks:
        pid, status = os.wait()
        if pid in ranks:
            ranks.remove(pid)
            if status:
                time.sleep(1)
                for pid in ranks:
                    os.kill(pid, signal.SIGKILL)
                break
    os._exit(0)


def run_case(function, stem, rank):
    error = value = None
    shared = Path(f"{stem}-folder")
    shared.mkdir(exist_ok=True)
    environment = dict(os.environ)
    try:
        value = function(shared) if "folder" in inspect.signature(function).parameters else function()
    except BaseException as exception:
        error = f"Rank {rank}: {traceback.format_exc()}"
        if isinstance(exception, AssertionError):
            frame = list(traceback.walk_tb(exception.__traceback__))[-1][0]
            error += "".join(f"  {key} = {repr(each)[:400]}\n" for key, each in frame.f_locals.items())
    os.environ.clear()
    os.environ.update(environment)
    partial = Path(f"{stem}.{rank}.partial")
    partial.write_bytes(pickle.dumps((error, value)))
    partial.rename(f"{stem}.{rank}")
    if error:
        os._exit(1)


if __name__ == "__main__":
    serve(*sys.argv[1:])
