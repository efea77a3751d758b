"""A stand-in for a GPU, for finding tensors that are on the wrong device and calls that wait for the device.

`pytest --simulate` runs the GPU tests on it. torch and Paceline take it for an accelerator. It has its own memory count
and random generator, and its collectives refuse CPU tensors. Its kernels are the CPU's and finish at once, so it says
nothing about a GPU's numerics, the order of streams, or NCCL.
"""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

NAME, BACKEND = "sim", "simccl"
LIBRARY = "TEST_SIMULATED_DEVICE"  # The variable that holds the compiled library's path.
_SOURCE = Path(__file__).with_name("device.cpp")
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paceline-tests"


def build():
    """Compiles the device once. torch loads it in any process that has the library's folder on its path."""
    import torch

    folder = _CACHE / hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = folder / "device.so"
    if not library.exists():
        metadata = folder / "simulated_device-1.dist-info"
        metadata.mkdir(parents=True, exist_ok=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated-device\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[torch.backends]\n{NAME} = {__name__}.backend:load\n")
        root = Path(torch.__file__).parent
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
        with tempfile.TemporaryDirectory(dir=folder) as aside:
            subprocess.run([os.environ.get("CXX", "c++"), _SOURCE, *flags, "-o", Path(aside, "built")], check=True)
            Path(aside, "built").rename(library)
    return library
