"""Running tests on real processes, many cases to a launch.

    cases = Cases(__file__)

    @cases.on(1, 2)                # The body runs, and asserts, in every process of a 1- and a 2-process job.
    def test_something(): ...

    @cases.recorded                # The body runs when a test asks for its results.
    def training(): return ...

    def test_same():
        assert cases.results(training, 2) == cases.results(training, 2, library="accelerate")

In the processes, `import accelerate` gives Paceline unless the library is "accelerate". A case that has a parameter
`folder` gets a fresh folder that its processes share, and a case may call `pytest.skip`. The processes are forked
after the test module is imported, so import heavy libraries at its top, and compute nothing there.

Cases run on the CPU, and see no GPU. With `on_gpus=True`, given to `Cases` or to one case, they run on the machine's
GPUs if it has any, and are part of `make test-gpu`. A plain test that reads such results needs `@pytest.mark.gpu`.
"""

import contextlib
import functools
import importlib.util
import json
import math
import os
import pickle
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.support.environment import SAFE_ENVIRONMENT, rank_variables
from tests.support.gpus import find_gpus, gpu_count, is_simulated, sharing_variables, with_gpus
from tests.support.ranks import Report, heading

_ON_ONE_CORE = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
_HEAVY_IMPORT = re.compile(
    r"^\s*(from|import) (transformers|peft|trl|diffusers|tests\.support\.(llama|sharding))\b", re.M
)
_ENGINE_USE = re.compile(r"^\s*(from|import) (deepspeed|peft|trl|tests\.support\.trainer_runs)\b|\bzero\(", re.M)
# Each rank would import the last two, in the middle of a case.
_ENGINE_MODULES = ["deepspeed", "peft", "deepspeed.runtime.zero.muon.muon_optimizer", "peft.tuners.lora.bnb"]
_OWN_MODULES = ["paceline", "paceline.accelerator", "paceline.utils"]
_HEAVY_MODULES = ["transformers.trainer", "transformers.models.llama.modeling_llama"]


def kill_tree(process):
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each.pid, signal.SIGKILL)


class _Case(NamedTuple):
    counts: tuple | None
    on_gpus: bool
    needs_gpus: bool = False
    needs: tuple = ()


class Cases:
    """The cases of one test module.

    Args:
        file: The module's file.
        env: Variables for its processes. `{"PACELINE_SEPARATE_HOST_GROUP": "0"}` gives CPU ranks one process group.
        timeout: The seconds that one case may take.
        on_gpus: Whether its cases use the machine's GPUs.
        spawn: Whether each rank is a new interpreter on the CPU too, as it always is on a GPU.
    """

    # conftest.py sets these four from pytest's command line.
    selected = None
    always_spawn = False
    most_seconds_per_case = math.inf
    deadline = math.inf

    def __init__(self, file, env=None, timeout=300, on_gpus=False, spawn=False):
        self.file, self.env, self.timeout, self.on_gpus, self.spawn = file, env or {}, timeout, on_gpus, spawn
        self.functions, self.cases, self.outcomes = {}, {}, {}

    def on(self, *counts, on_gpus=None, needs_gpus=False, needs=()):
        """`needs_gpus` skips the case on a machine without a GPU, and `needs` if it lacks one of these packages."""

        def decorate(function):
            case = self._add(function, counts, needs_gpus or on_gpus, needs_gpus, needs)

            @pytest.mark.parametrize("processes", counts, ids=lambda count: f"{count}p")
            def test(processes):
                self.results(function, processes)

            return pytest.mark.gpu(test) if case.on_gpus else test

        return decorate

    def recorded(self, function=None, *, on=None, on_gpus=None, needs=()):
        """`on` lists the process counts at which it is needed, if not all."""
        if function is None:
            return functools.partial(self.recorded, on=on, on_gpus=on_gpus, needs=needs)
        self._add(function, on, on_gpus, False, needs)
        return function

    def results(self, function, processes, library="paceline"):
        """What the function returned in each process."""
        name = function.__name__
        if reason := self._reason_to_skip(name, processes):
            pytest.skip(reason)
        while (name, processes, library) not in self.outcomes:
            if time.time() > self.deadline:
                pytest.fail("Not run: the time for the whole test run is up.", pytrace=False)
            self._launch([name, *self._companions(name, processes, library)], processes, library)
        outcome = self.outcomes[name, processes, library]
        if outcome.error:
            pytest.fail(outcome.error, pytrace=False)
        if outcome.skipped:
            pytest.skip(outcome.skipped)
        return outcome.value

    def _add(self, function, counts, on_gpus, needs_gpus, needs):
        case = _Case(counts, self.on_gpus if on_gpus is None else on_gpus, needs_gpus, tuple(needs))
        self.functions[function.__name__], self.cases[function.__name__] = function, case
        return case

    def _uses_gpus(self, name):
        return self.cases[name].on_gpus and gpu_count() > 0

    def _reason_to_skip(self, name, processes):
        case = self.cases[name]
        if missing := [package for package in case.needs if importlib.util.find_spec(package) is None]:
            return f"missing package: {', '.join(missing)}"
        if case.needs_gpus and not gpu_count():
            return "needs a GPU"
        if self._uses_gpus(name) and processes > max(2, gpu_count()):
            return f"needs {processes} GPUs"  # Ranks that share a GPU take turns on it, which is slow.
        return None

    def _companions(self, name, processes, library):
        for other, case in self.cases.items():
            is_selected = library == "paceline" and (self.file, other) in (self.selected or ())
            if (
                other != name
                and (is_selected or not other.startswith("test_"))
                and (other, processes, library) not in self.outcomes
                and processes in (case.counts or [processes])
                and self._uses_gpus(other) == self._uses_gpus(name)
                and (case.on_gpus or not self.always_spawn)
                and not self._reason_to_skip(other, processes)
            ):
                yield other

    def _launch(self, names, processes, library):
        uses_gpus = self._uses_gpus(names[0])
        spawn = self.spawn or self.always_spawn or (uses_gpus and not is_simulated())
        shares_a_gpu = processes > 1 and (gpu_count() == 1 if uses_gpus else self.always_spawn)
        env = os.environ | SAFE_ENVIRONMENT | _ON_ONE_CORE
        request = {
            "file": self.file,
            "names": names,
            "library": library,
            "env": (with_gpus(env, min(processes, gpu_count())) if uses_gpus else env) | self.env,
            "ranks": sharing_variables(processes) if shares_a_gpu else rank_variables(processes),
            "spawn": spawn,
            "gpu_backend": find_gpus().backend if uses_gpus else None,
        }
        server = _server((), (), False) if spawn else self._forking_server(library, uses_gpus)
        with tempfile.TemporaryDirectory() as folder:
            note = server.run(request, Path(folder), min(self.timeout, self.most_seconds_per_case), self.deadline)
            outcomes = _read_outcomes(Path(folder), names, processes, note)
        self.outcomes |= {(name, processes, library): outcome for name, outcome in outcomes.items()}

    def _forking_server(self, library, uses_gpus):
        # Making an optimizer imports dynamo. Libraries read other variables than Paceline's when they load.
        source = Path(self.file).read_text()
        heavy = _HEAVY_MODULES * bool(_HEAVY_IMPORT.search(source))
        if heavy and _ENGINE_USE.search(source) and not uses_gpus:
            heavy += [name for name in _ENGINE_MODULES if importlib.util.find_spec(name.partition(".")[0])]
        preloads = (*_OWN_MODULES * (library == "paceline"), "pytest", "torch._dynamo", *heavy)
        fixed = {key: value for key, value in self.env.items() if not key.startswith(("ACCELERATE_", "PACELINE_"))}
        return _server(preloads, tuple(fixed.items()), uses_gpus)


def _read_outcomes(folder, names, processes, note):
    """Stops at a case that failed: the ranks are out of step after it, so the other cases get a new launch."""
    log, outcomes = (folder / "log").read_text(errors="replace"), {}
    exits = {file.suffix[1:]: int(file.read_text()) for file in folder.glob("exit.*")}
    trouble = [note] * bool(note) + [_describe_exit(rank, code) for rank, code in exits.items() if code]
    stacks = {file.suffix[1:]: file.read_text() for file in sorted(folder.glob("stacks.*"))}
    trouble += [f"Rank {rank} was at:\n{text}" for rank, text in stacks.items() if text]

    def failure(lines, name):
        return Report(error="\n".join([*lines, *trouble, "Output:", log[max(log.find(heading(name)), 0) :][-12000:]]))

    for name in names:
        files = {rank: folder / f"{name}.{rank}" for rank in range(processes)}
        reports = {rank: Report(*pickle.loads(file.read_bytes())) for rank, file in files.items() if file.exists()}
        errors = [f"Rank {rank}: {report.error}" for rank, report in reports.items() if report.error]
        if errors or len(reports) < processes:
            return outcomes | {name: failure(errors, name)}
        outcomes[name] = Report([report.value for report in reports.values()], skipped=reports[0].skipped)
    if trouble:
        # Any of the cases may have left the thread or the object that did it.
        lines = [f"The launch ended badly after its cases had passed: {', '.join(names)}."]
        return dict.fromkeys(names, failure(lines, names[-1]))
    return outcomes


def _describe_exit(rank, code):
    return f"Rank {rank} exited with {code}." if code > 0 else f"Rank {rank} died of {signal.Signals(-code).name}."


class _Server:
    """A handle on `tests.support.forking`."""

    def __init__(self, preloads, own_env, uses_gpus):
        env = os.environ | SAFE_ENVIRONMENT | _ON_ONE_CORE
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the server
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", "tests.support.forking", *preloads],
            env=(with_gpus(env) if uses_gpus else env) | dict(own_env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            bufsize=0,
        )

    def run(self, request, folder, seconds_per_case, deadline):
        """Returns why the launch had to be stopped, if it had to be."""
        (folder / "request").write_text(json.dumps(request | {"folder": folder}, default=os.fspath))
        self.process.stdin.write(bytes(folder / "request") + b"\n")
        supervisor = self.process.stdout.readline()
        assert supervisor, f"The server has ended: {os.pread(self.log.fileno(), 20000, 0).decode()}"
        note = "Interrupted."
        try:
            note = self._wait([folder / f"{name}.0" for name in request["names"]], seconds_per_case, deadline)
        finally:
            if note:
                os.kill(int(supervisor), signal.SIGUSR2)  # Every rank writes down its stacks.
                time.sleep(1)
                kill_tree(SimpleNamespace(pid=int(supervisor)))
            self.process.stdout.readline()
        return note

    def _wait(self, reports, seconds_per_case, deadline):
        finished, since = 0, time.monotonic()
        while not select.select([self.process.stdout], [], [], 1)[0]:
            if (count := sum(report.exists() for report in reports)) > finished:
                finished, since = count, time.monotonic()
            if time.monotonic() - since > seconds_per_case:
                return f"Stopped after {seconds_per_case:g} s in which no case finished."
            if time.time() > deadline:
                return "Stopped: the time for the whole test run is up."
        return ""


_server = functools.lru_cache(maxsize=6)(_Server)
