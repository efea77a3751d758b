"""A config file for this node, without questions."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal

from paceline._internal.core.config_file import BASE_CONFIG, default_config_file, write_config
from paceline._internal.core.enums import DistributedType
from paceline._internal.core.settings.training import MIXED_PRECISION
from paceline._internal.launch.hardware import find_accelerators


def plain_setup(device: str, processes: int) -> dict[str, Any]:
    """The keys for DDP, or for one process."""
    several = DistributedType.__members__.get(f"MULTI_{device.upper()}", DistributedType.MULTI_GPU)
    kind = several if processes > 1 else DistributedType.NO
    return BASE_CONFIG | {"distributed_type": kind.value, "num_processes": processes, "use_cpu": device == "cpu"}


def write_basic_config(
    mixed_precision: str = "no", save_location: str | os.PathLike[str] = default_config_file
) -> Path | Literal[False]:
    """Write a config file that uses all of this node's accelerators, and return its path.

    A file that exists is left as it is, and the result is then False.

    Args:
        mixed_precision: The precision to write: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        save_location: The file to write. The default is the one that `paceline launch` reads by itself.
    """
    precision = MIXED_PRECISION.resolve(mixed_precision).value
    path = Path(save_location).expanduser()
    if path.exists():
        print(f"{path} exists already, and was left as it is. Delete it, or run `paceline config`.")
        return False
    device, count = find_accelerators()
    write_config(plain_setup(device, max(1, count)) | {"mixed_precision": precision}, path)
    return path
