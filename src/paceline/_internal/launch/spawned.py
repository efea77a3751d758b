"""Running a function as one rank, for scripts that start their processes themselves."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from paceline._internal.core.enums import DistributedType
from paceline._internal.core.variables import get_int_from_env


class PrepareForLaunch:
    """Makes a function fit for `torch.multiprocessing.spawn`, which passes the local rank first.

    The caller sets `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, and on several nodes `NPROC` and `NODE_RANK`.

    Args:
        launcher: The function. It gets the other arguments.
        distributed_type: Unless it is `NO` or `XLA`, each process gets its `RANK` and `LOCAL_RANK`.
        debug: Make the processes ranks on the CPU, whatever the type.
    """

    def __init__(
        self, launcher: Callable[..., Any], distributed_type: DistributedType | str = "NO", debug: bool = False
    ) -> None:
        self.launcher, self.distributed_type, self.debug = launcher, DistributedType(distributed_type), debug

    def __call__(self, index: int, *args: Any) -> None:
        if self.debug or self.distributed_type not in (DistributedType.NO, DistributedType.XLA):
            first_rank = get_int_from_env(["NPROC"], 1) * get_int_from_env(["NODE_RANK"], 0)
            os.environ.update(RANK=str(first_rank + index), LOCAL_RANK=str(index))
        if self.debug:
            os.environ["ACCELERATE_USE_CPU"] = "true"
        os.environ["FORK_LAUNCHED"] = "1"
        self.launcher(*args)
