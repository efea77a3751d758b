"""Running tests on real processes, many cases to a launch.

    cases = Cases(__file__)

    @cases.on(1, 2)                # The body runs, and asserts, in every process of a 1- and a 2-process job.
    def test_something(): ...

    @cases.recorded                # The body runs when a test asks for its results.
    def training(): return ...

    def test_same():
        assert cases.results(training, 2) == cases.results(training, 2, library="accelerate")

In the processes, `import accelerate` gives Paceline unless the library is "accelerate". A case that has a parameter
`folder` gets a fresh folder that its processes share. The processes are forked after the test module is imported, so
import heavy libraries at its top, and compute nothing there.

Cases run on the CPU. Those of `Cases(__file__, on_gpus=True)` run on GPUs if each process can have one, and with
`@cases.on(1, needs_gpus=True)` they are skipped if not.
"""

import contextlib
import functools
import json
import os
import pickle
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
# Keeps every library on this machine, and away from the developer's own settings.
SAFE_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "TPU_SKIP_MDS_QUERY": "1",
    "PJRT_DEVICE": "CPU",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DS_ACCELERATOR": "cpu",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONDONTWRITEBYTECODE": "",  # Or each launch would compile Paceline again.
    "PACELINE_SEPARATE_HOST_GROUP": "1",  # CPU ranks get the two process groups of a GPU job.
}
_ON_ONE_CORE = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
_HEAVY_IMPORT = re.compile(r"^\s*(from|import) (transformers|peft|trl|diffusers)\b", re.MULTILINE)
_HEAVY_MODULES = ["transformers.trainer", "transformers.models.llama.modeling_llama"]


@functools.cache
def gpu_count():
    import torch

    return torch.accelerator.device_count()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run(*command, env=None, timeout=180, check=True, cwd=None):
    """Run a command. When its time is up, end everything that it started."""
    process = subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | SAFE_ENVIRONMENT | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill_tree(process)
        pytest.fail(f"{command} took more than {timeout} s:\n" + "\n".join(process.communicate()), pytrace=False)
    assert not check or process.returncode == 0, f"{command} exited with {process.returncode}:\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def paceline(*arguments, env=None, **options):
    """Run the command line, with no default config file unless `env` has an HF_HOME."""
    hub = os.environ.get("HF_HUB_CACHE") or Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser() / "hub"
    with tempfile.TemporaryDirectory() as home:
        env = {"HF_HOME": home, "HF_HUB_CACHE": str(hub)} | (env or {})
        return run(sys.executable, "-m", "paceline", *arguments, env=env, **options)


def kill_tree(process):
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each.pid, signal.SIGKILL)


@contextlib.contextmanager
def paceline_warnings():
    """Collects the text of Paceline's warnings. Most are given on the main process only."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts.extend(str(each.message) for each in caught if each.category.__name__ == "PacelineWarning")


def assert_no_real_accelerate():
    files = [getattr(module, "__file__", "") for name, module in sys.modules.items() if name.startswith("accelerate")]
    assert files
    assert all("paceline" in Path(file).parts for file in files), files


class Cases:
    selected = None

    def __init__(self, file, env=None, timeout=300, on_gpus=False):
        self.file, self.env, self.timeout, self.on_gpus = file, env or {}, timeout, on_gpus
        self.need_gpus = set()
        self.functions, self.counts, self.outcomes = {}, {}, {}

    def on(self, *counts, needs_gpus=False):
        def decorate(function):
            if needs_gpus:
                self.need_gpus.add(function.__name__)
            self.functions[function.__name__], self.counts[function.__name__] = function, counts

            @pytest.mark.parametrize("processes", counts, ids=lambda count: f"{count}p")
            def test(processes):
                if needs_gpus and not self._uses_gpus(processes):
                    pytest.skip(f"needs {processes} GPU{'s' * (processes > 1)}, and this machine has {gpu_count()}")
                self.results(function, processes)

            return test

        return decorate

    def recorded(self, function=None, *, on=None):
        """`on` lists the process counts at which it is needed, if not all."""
        if function is None:
            return lambda function: self.recorded(function, on=on)
        self.functions[function.__name__], self.counts[function.__name__] = function, on
        return function

    def results(self, function, processes, library="paceline"):
        """What the function returned in each process."""
        name = function.__name__
        while (name, processes, library) not in self.outcomes:
            self._launch([name, *self._companions(name, processes, library)], processes, library)
        failure, values = self.outcomes[name, processes, library]
        if failure:
            pytest.fail(failure, pytrace=False)
        return values

    def _uses_gpus(self, processes):
        return self.on_gpus and gpu_count() >= processes

    def _companions(self, name, processes, library):
        for other, counts in self.counts.items():
            is_test = other.startswith("test_")
            if (
                other == name
                or (other, processes, library) in self.outcomes
                or processes not in (counts or [processes])
                or (other in self.need_gpus and not self._uses_gpus(processes))
            ):
                continue
            if not is_test or (library == "paceline" and (self.file, other) in (self.selected or ())):
                yield other

    def _launch(self, names, processes, library):
        env = os.environ | SAFE_ENVIRONMENT | _ON_ONE_CORE | self.env
        if self._uses_gpus(processes):
            del env["ACCELERATE_USE_CPU"]
        if processes > 1:
            env |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes), "RANK": "0", "LOCAL_RANK": "0"}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        # Making an optimizer imports dynamo. Libraries read other variables than Paceline's when they load.
        preloads = ["torch._dynamo", *_HEAVY_MODULES * bool(_HEAVY_IMPORT.search(Path(self.file).read_text()))]
        if self.on_gpus:
            preloads = []  # A process that has touched a GPU cannot be forked, and an import may.
        fixed = {key: value for key, value in self.env.items() if not key.startswith(("ACCELERATE_", "PACELINE_"))}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            request = {"file": self.file, "folder": name, "names": names, "env": env}
            note = _server(library, tuple(preloads), tuple(fixed.items())).run(request, self.timeout)
            for case in names:
                files = [folder / f"{case}.{rank}" for rank in range(processes)]
                reports = [pickle.loads(file.read_bytes()) for file in files if file.exists()]
                errors = [error for error, _ in reports if error]
                if not errors and len(reports) == processes:
                    self.outcomes[case, processes, library] = None, [value for _, value in reports]
                    continue
                log = (folder / "log").read_text(errors="replace")
                failure = "\n".join([*errors, note, "Output:", log[-6000:]])
                self.outcomes[case, processes, library] = failure, None
                return  # The processes are out of step now, so the remaining cases get a new launch.


class _Server:
    """A handle on `tests.support.forking`."""

    def __init__(self, library, preloads, env):
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the server
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", "tests.support.forking", library, *preloads],
            env=os.environ | SAFE_ENVIRONMENT | _ON_ONE_CORE | dict(env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            bufsize=0,
        )

    def run(self, request, timeout):
        self.process.stdin.write(json.dumps(request, default=os.fspath).encode() + b"\n")
        child = self.process.stdout.readline()
        assert child, f"The server has ended: {os.pread(self.log.fileno(), 20000, 0).decode()}"
        has_ended = False
        try:
            has_ended = bool(select.select([self.process.stdout], [], [], timeout)[0])
        finally:
            if not has_ended:
                os.kill(int(child), signal.SIGUSR2)
                time.sleep(1)
                kill_tree(SimpleNamespace(pid=int(child)))
            self.process.stdout.readline()
        return "" if has_ended else f"The launch took more than {timeout} s."


_server = functools.lru_cache(maxsize=6)(_Server)
