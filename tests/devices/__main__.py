"""`make test-gpu`: every test that is marked `gpu`, with the Python and the packages that are installed.

Further arguments go to pytest. A machine may be lent for minutes only, so failures are printed as they come, a case
that hangs is stopped with its stacks, and all cases stop at a deadline.
"""

import importlib.util
import os
import re
import sys
import time

from tests.support.environment import ROOT, SAFE_ENVIRONMENT
from tests.support.gpus import find_gpus, simulate_a_gpu

SECONDS_IN_ALL, SECONDS_PER_CASE = 450, 120
CORES_PER_WORKER = 2
# The names to import, and to install.
REQUIRED = {name: name for name in ("torch", "cloudpickle", "numpy", "packaging", "psutil", "rich", "safetensors")}
REQUIRED |= {"xxhash": "xxhash", "yaml": "pyyaml", "pytest": "pytest"}
_MARKED = re.compile(r"(on|needs)_gpus=True|mark\.gpu\b")


def main(arguments):
    start = time.time()
    if missing := [package for name, package in REQUIRED.items() if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Run `{sys.executable} -m pip install {' '.join(missing)}`, "
            "or name another Python, as in `make test-gpu PYTHON=.venv/bin/python`."
        )
    if "--simulate" in arguments:
        simulate_a_gpu()
    gpus = find_gpus()
    print(gpus, flush=True)

    options = ["-m", "gpu", "-p", "tests.support.gpu_report", "-W", "ignore::pytest.PytestConfigWarning"]
    if not gpus.names:
        options.append("--spawn")
    elif "--simulate" not in arguments:
        options += [f"--case-seconds={SECONDS_PER_CASE}", f"--deadline={start + SECONDS_IN_ALL}"]
    workers = min(len(os.sched_getaffinity(0)) // CORES_PER_WORKER, 8)
    if importlib.util.find_spec("xdist") is None:
        print("Without pytest-xdist the files run one after another, and the time may not suffice.", flush=True)
    elif workers > 1:
        options += ["-p", "xdist", f"--numprocesses={workers}", "--dist=loadfile"]

    files = [file for file in sorted((ROOT / "tests").rglob("test_*.py")) if _MARKED.search(file.read_text())]
    # Other plugins that happen to be installed could only slow the run or break it.
    env = os.environ | SAFE_ENVIRONMENT | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HF_HUB_OFFLINE": "1"}
    os.execve(sys.executable, [sys.executable, "-u", "-m", "pytest", *files, *options, *arguments], env)


if __name__ == "__main__":
    main(sys.argv[1:])
