"""Importing DeepSpeed."""

from __future__ import annotations

import os
from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.core.packages import require
from paceline._internal.runtime.distributed.mesh import connected
from paceline._internal.runtime.process import DistributedContext


def load_deepspeed(process: DistributedContext) -> Any:
    """DeepSpeed, on this process's device and in its group."""
    on_cpu = process.device.type == "cpu"
    if on_cpu:
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    deepspeed: Any = require("deepspeed", "Training with DeepSpeed")
    theirs = deepspeed.get_accelerator().device_name()
    if theirs != process.device.type:
        raise SettingError(
            f"DeepSpeed has chosen {theirs}, but this process trains on {process.device.type}. "
            f"Set DS_ACCELERATOR={process.device.type} before it is imported."
        )
    if on_cpu:
        # Only inference uses this extension, and building it takes minutes and a compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    process = connected(process)
    os.environ.setdefault("LOCAL_RANK", str(process.device.index or process.place.local_rank))
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    return deepspeed
