"""Facts about this installation that are safe to put into a bug report."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
from pathlib import Path

_PACKAGES = (
    *("torch", "numpy", "safetensors", "accelerate", "transformers", "peft", "trl", "diffusers", "datasets"),
    *("deepspeed", "torchao", "torchdata", "bitsandbytes", "transformer_engine", "torch_xla"),
)


def package_versions() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
