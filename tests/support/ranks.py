"""What one rank of a launch does: it runs the cases, and leaves a report on each in the launch's folder."""

import faulthandler
import importlib
import importlib.util
import inspect
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple


class Report(NamedTuple):
    value: Any = None
    error: str = ""
    skipped: str = ""


def heading(name):
    """The line in the launch's log at which a case begins."""
    return f"--- {name}\n"


def load_cases(file):
    if simulated := sys.modules.get("tests.support.simulated_device.backend"):
        simulated.take_the_gpu_paths()
    spec = importlib.util.spec_from_file_location("cases_module", file)
    module = sys.modules["cases_module"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    registries = [each for each in vars(module).values() if hasattr(each, "outcomes")]
    return {name: function for each in registries for name, function in each.functions.items()}


def show_stacks_on_trouble(folder, rank):
    faulthandler.enable()
    # All ranks get the signal at once, and would mix their words in a shared file.
    faulthandler.register(signal.SIGUSR2, os.open(Path(folder, f"stacks.{rank}"), os.O_WRONLY | os.O_CREAT))


def run_cases(functions, names, folder, rank, library):
    for name in names:
        print(heading(name), end="", flush=True)
        partial = Path(folder, f"{name}.{rank}.partial")
        report = _run_case(functions[name], Path(folder, f"{name}-folder"))
        with partial.open("wb") as file:
            _OnTheCpu(file).dump(tuple(report))
        partial.rename(partial.with_suffix(""))
        if report.error:
            os._exit(1)
    if library != "paceline":
        # Only its results count. It leaves gloo's threads running, and one that outlives Python aborts the process.
        os._exit(0)


def _run_case(function, shared):
    import pytest

    shared.mkdir(exist_ok=True)
    environment = dict(os.environ)
    try:
        return Report(function(shared) if "folder" in inspect.signature(function).parameters else function())
    except pytest.skip.Exception as skip:
        return Report(skipped=skip.msg)
    except BaseException as exception:
        error = traceback.format_exc()
        if isinstance(exception, AssertionError):
            frame = list(traceback.walk_tb(exception.__traceback__))[-1][0]
            error += "".join(f"  {key} = {repr(each)[:400]}\n" for key, each in frame.f_locals.items())
        return Report(error=error)
    finally:
        os.environ.clear()
        os.environ.update(environment)


class _OnTheCpu(pickle.Pickler):
    """The process that reads a report sees no GPU."""

    def reducer_override(self, value):
        if isinstance(value, sys.modules["torch"].Tensor) and not (value.is_cpu or value.is_meta):
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _run_spawned(file, folder, names, library, gpu_backend, **_):
    rank = int(os.environ.get("RANK", 0))
    show_stacks_on_trouble(folder, rank)
    if library == "paceline":
        importlib.import_module("paceline").install()
    dist = importlib.import_module("torch.distributed")
    if gpu_backend:
        dist.Backend.default_device_backend_map["cuda"] = gpu_backend
    run_cases(load_cases(file), names, folder, rank, library)


if __name__ == "__main__":
    _run_spawned(**json.loads(Path(sys.argv[1]).read_text()))
