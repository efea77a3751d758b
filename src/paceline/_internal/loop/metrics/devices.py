"""What a device can do at most, and the most memory that it has held."""

from __future__ import annotations

import re
import sys
from collections import Counter

import psutil
import torch
from torch import nn

from paceline._internal.runtime.devices import accelerator_type, device_module

_KINDS = ("fp32", "tf32", "half", "fp8")
# Dense TFLOPS, in the order of `_KINDS`, with sums in fp32. The first name that matches counts.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    "GB200": (80, 1250, 2500, 5000),
    "B200": (75, 1125, 2250, 4500),
    "H[128]00 NVL": (60, 417.5, 835.5, 1670.5),
    "H[18]00 PCIe": (51, 378, 756, 1513),
    "G?H[128]00": (67, 494.5, 989.5, 1979),
    "A[18]00(?! 40GB Active)": (19.5, 156, 312, None),
    "L40S": (91.6, 183, 362, 733),
    "L4": (30.3, 60, 121, 242),
    "A40": (37.4, 74.8, 149.7, None),
    "A10": (31.2, 62.5, 125, None),
    "V100-SXM2": (15.7, None, 125, None),
    "V100-PCIE": (14, None, 112, None),
    "T4": (8.1, None, 65, None),
    "RTX 4090$": (82.6, 82.6, 165.2, 330.3),
    "RTX 3090$": (35.6, 35.6, 71, None),
    "MI3(00|25)X": (163.4, 653.7, 1307.4, 2614.9),
}


def device_name(device: torch.device) -> str:
    name_of = getattr(device_module(device), "get_device_name", None)
    return device.type.upper() if name_of is None else str(name_of(device))


def peak_flops(name: str, kind: str) -> float | None:
    """For the device of that name. A slice of a GPU bears the name of the whole."""
    row = next((row for pattern, row in _PEAKS.items() if re.search(rf"\b{pattern}\b", name)), None)
    if row is None or "MIG" in name:
        return None
    peak = row[_KINDS.index(kind)] or (row[0] if kind == "tf32" else None)
    return peak and peak * 1e12


def kind_of_arithmetic(mixed_precision: str, models: list[nn.Module]) -> str:
    """What the matrix products run in."""
    if mixed_precision != "no":
        return "fp8" if mixed_precision == "fp8" else "half"
    sizes: Counter[bool] = Counter()
    for parameter in (each for model in models for each in model.parameters()):
        sizes[parameter.dtype.itemsize < 4] += parameter.numel()
    if sizes[True] > sizes[False]:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"


def peak_memory(device: torch.device) -> int | None:
    """A GPU's tensors, or the whole process on the CPU. The statistic is the script's too, so it is never reset."""
    if device.type != "cpu":
        read = device.type == accelerator_type() and getattr(device_module(device), "max_memory_allocated", None)
        return int(read(device)) if read else None
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
