"""Importing DeepSpeed, and telling it this rank's device."""

from __future__ import annotations

import os
from typing import Any

from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.packages import require
from paceline._internal.runtime.distributed.mesh import connected
from paceline._internal.runtime.process import DistributedContext
from paceline._internal.strategies.deepspeed.config import HfDeepSpeedConfig

_MPI_LOCAL_RANK = "OMPI_COMM_WORLD_LOCAL_RANK"
_NEED_LOCAL_RANKS = ("checkpoint.use_node_local_storage", "zero_optimization.pipeline_loading_checkpoint")


def load_deepspeed(process: DistributedContext) -> Any:
    """DeepSpeed, on this rank's device and in its group."""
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
    export_device_index(process)
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    return deepspeed


def export_device_index(process: DistributedContext) -> None:
    """DeepSpeed takes `LOCAL_RANK` for the device's index, which it is not where each task sees only its own GPU.

    It reads the variable again and again, also while transformers loads a model, so the change must stay.
    """
    index = str(_device_index(process))
    os.environ["LOCAL_RANK"] = index
    if _MPI_LOCAL_RANK in os.environ:  # DeepSpeed asserts that the two are equal.
        os.environ[_MPI_LOCAL_RANK] = index


def require_true_local_ranks(config: HfDeepSpeedConfig, process: DistributedContext) -> None:
    """Refuse the options that need `LOCAL_RANK` to be a rank, if it is not one everywhere. All ranks call."""
    options = [key for key in _NEED_LOCAL_RANKS if config.is_true(key)] if process.world.size > 1 else []
    if options and process.world.any(_device_index(process) != process.rank_info.local_rank):
        raise UnsupportedError(
            f"{options[0]} needs each rank's GPU to have the number of its local rank, and here it has not. Let every "
            "task see all GPUs of its node (with Slurm, --gpus-per-node in place of --gpus-per-task), or turn it off."
        )


def _device_index(process: DistributedContext) -> int:
    return process.rank_info.local_rank if process.device.index is None else process.device.index
