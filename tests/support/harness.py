"""What most tests need: cases on real processes, commands with a time limit, and Paceline's warnings."""

import contextlib
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

from tests.support.cases import Cases, kill_tree
from tests.support.environment import ROOT, SAFE_ENVIRONMENT, free_port
from tests.support.gpus import gpu_count

__all__ = [
    "ROOT",
    "SAFE_ENVIRONMENT",
    "Cases",
    "assert_no_real_accelerate",
    "free_port",
    "gpu_count",
    "kill_tree",
    "paceline",
    "paceline_warnings",
    "run",
]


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
