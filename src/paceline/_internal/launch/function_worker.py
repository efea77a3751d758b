"""A worker that runs a function, in a fork of the caller or, from a file, in a new process."""

from __future__ import annotations

import atexit
import importlib
import linecache
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from paceline._internal.core.errors import UsageError
from paceline._internal.core.packages import is_installed, require
from paceline._internal.core.settings.launching import NUM_CPU_THREADS_PER_PROCESS as THREADS
from paceline._internal.launch.failures import report_to_launcher
from paceline._internal.launch.forking import keep_inherited_objects
from paceline._internal.runtime import process
from paceline._internal.runtime.partial_state import PartialState
from paceline._internal.runtime.watchdog.watchdog import stop_watchdog

RESULT = "result"
STREAMS = ("stdout", "stderr")
_CALL = "call"


def save_call(folder: Path, function: Callable[..., Any], args: Sequence[Any]) -> None:
    """For `python -m paceline._internal.launch.function_worker FOLDER`."""
    cloudpickle = require("cloudpickle", "Launching a function where this process cannot be forked")
    try:
        call = cloudpickle.dumps((function, args))
    except Exception as error:
        raise UsageError(
            f"This process cannot be forked, since it has used an accelerator or a process group, and the function "
            f"cannot be sent to new ones: {error}. Make that object inside the function, or restart the kernel."
        ) from error
    cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    uses_drop_in = any(type(finder).__module__.startswith("paceline._internal.compat.") for finder in sys.meta_path)
    (folder / _CALL).write_bytes(pickle.dumps((sys.path, uses_drop_in, cells, call)))


def run_forked(folder: Path, function: Callable[..., Any], args: Sequence[Any]) -> NoReturn:
    """torch's wrapper must not get control back, so this ends the process."""
    code = 1
    try:
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        keep_inherited_objects(sys.stdout, sys.stderr, sys.excepthook, *handlers)
        # Exit handlers run in reverse order, so this one ends the process before any of the parent's is reached.
        atexit.register(lambda: _exit(code))
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _take_over_output(folder)
        process.destroy()  # An Accelerator that the parent has made stands for one process.
        PartialState._reset_state()
        if threads := THREADS.resolve().value:
            torch.set_num_threads(threads)
        code = _run(folder, lambda: (function, args), pickle)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        atexit._run_exitfuncs()
    finally:
        _exit(code)


def _exit(code: int) -> NoReturn:
    try:
        stop_watchdog()
        for child in multiprocessing.active_children():
            child.terminate()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _run_saved(folder: Path) -> NoReturn:
    _take_over_output(folder)
    sys.path[:], uses_drop_in, cells, call = pickle.loads((folder / _CALL).read_bytes())
    linecache.cache.update(cells)
    if uses_drop_in:
        importlib.import_module("paceline").install()
    sys.exit(_run(folder, lambda: pickle.loads(call), require("cloudpickle", "Returning a result")))


def _take_over_output(folder: Path) -> None:
    """The caller shows these files. A kernel would not see what another process writes to its own descriptors."""
    for descriptor, name in enumerate(STREAMS, start=1):
        file = os.open(folder / f"{name}.{os.environ.get('RANK', '0')}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(file, descriptor)
        os.close(file)
        stream = open(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
    sys.excepthook = traceback.print_exception  # Python's own hook cannot show the source of a cell.
    report_to_launcher()


def _run(folder: Path, load: Callable[[], Any], pickler: Any) -> int:
    try:
        function, args = load()
        result = function(*args)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        sys.excepthook(SystemExit, stop, None)
        return 1
    except BaseException as error:
        sys.last_value = error  # As Python does. Exit handlers then do not wait for the other ranks.
        sys.excepthook(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return 1
    if os.environ.get("RANK", "0") == "0" and result is not None:
        _save_result(folder, result, pickler)
    return 0


def _save_result(folder: Path, result: object, pickler: Any) -> None:
    """The work is done, so a result that cannot travel is no reason to fail."""
    try:
        (folder / RESULT).write_bytes(pickler.dumps(result))
    except Exception as error:
        if pickler is pickle and is_installed("cloudpickle"):
            _save_result(folder, result, importlib.import_module("cloudpickle"))
        else:
            print(f"paceline: the return value cannot be sent back ({error}). Return plain data.", file=sys.stderr)


if __name__ == "__main__":
    _run_saved(Path(sys.argv[1]))
