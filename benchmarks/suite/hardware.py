"""Choosing what to run on."""

import subprocess
import sys
from dataclasses import dataclass

from paceline._internal.cli.system import processor_name
from paceline._internal.core.resources import usable_cores

# In a process of its own: a child's peak memory starts from its parent's.
_PROBE = """
import torch
kind = torch.accelerator.current_accelerator(check_available=True)
if kind is not None and kind.type != "mps":
    properties = torch.get_device_module(kind).get_device_properties(0)
    print(torch.accelerator.device_count(), properties.total_memory, properties.name)
"""


@dataclass
class Hardware:
    """Attributes:
    gpus: 0 for the CPU.
    memory: The bytes of one GPU.
    """

    name: str
    gpus: int
    memory: int = 0

    @classmethod
    def find(cls, cpu):
        if not cpu and (answer := subprocess.check_output([sys.executable, "-c", _PROBE], text=True).strip()):
            count, memory, name = answer.splitlines()[-1].split(maxsplit=2)
            return cls(f"{count} x {name}", int(count), int(memory))
        return cls(f"{usable_cores()} cores of {processor_name()}", 0)

    @property
    def ranks(self):
        return min(2, self.gpus or 2)

    def has_room_for(self, gigabytes):
        return not self.gpus or gigabytes * 1e9 < 0.8 * self.memory

    def environment(self, ranks):
        """Every side gets the same threads."""
        variables = {"OMP_NUM_THREADS": str(max(1, usable_cores() // ranks)), "DS_ACCELERATOR": "cpu"}
        variables["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        return variables if self.gpus else variables | {"ACCELERATE_USE_CPU": "true"}
