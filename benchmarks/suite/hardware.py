"""Choosing what to run on."""

import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from paceline._internal.launch.hardware import usable_cores

# In a process of its own: a child's peak memory starts from its parent's.
_PROBE = """
import torch
kind = torch.accelerator.current_accelerator(check_available=True)
if kind is not None and kind.type != "mps":
    print(torch.accelerator.device_count(), torch.get_device_module(kind).get_device_name())
"""


@dataclass
class Hardware:
    """Attributes:
    gpus: 0 for the CPU.
    """

    name: str
    gpus: int

    @classmethod
    def find(cls, cpu):
        if not cpu and (answer := subprocess.check_output([sys.executable, "-c", _PROBE], text=True).strip()):
            count, name = answer.split(maxsplit=1)
            return cls(f"{count} x {name}", int(count))
        return cls(f"{usable_cores()} cores of {_processor()}", 0)

    @property
    def processes(self):
        return min(2, self.gpus or 2)

    def environment(self, processes):
        """Every side gets the same threads."""
        variables = {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes)), "DS_ACCELERATOR": "cpu"}
        variables["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        return variables if self.gpus else variables | {"ACCELERATE_USE_CPU": "true"}


def _processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
