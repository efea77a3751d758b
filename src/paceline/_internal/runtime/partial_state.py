"""`PartialState`: the process's rank and device, for code that trains nothing."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
import torch.distributed as dist

from paceline._internal.core.enums import DistributedType
from paceline._internal.core.errors import SettingError, UnsupportedError
from paceline._internal.core.settings.sharding import USE_DEEPSPEED
from paceline._internal.core.settings.training import DEBUG
from paceline._internal.runtime import process
from paceline._internal.runtime.devices import accelerator_type, distributed_type_for
from paceline._internal.runtime.distributed.mesh import connected
from paceline._internal.runtime.rank_helpers import RankHelpers

_GROUP_OPTIONS = ("backend", "init_method", "timeout")


class PartialState(RankHelpers):
    """Connects this process to the others, if it is not yet, and describes it.

    Args:
        cpu: Use the CPU even where there is an accelerator.
        **kwargs: `backend`, `init_method` and `timeout` of the process group.
    """

    # transformers takes an empty dict here to mean that nothing has been set up.
    _shared_state: ClassVar[dict[str, Any]] = {}

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        if kwargs.pop("_use_sagemaker_dp", None):
            raise UnsupportedError("SageMaker's data-parallel library is not supported. Use torch's own backend.")
        unknown = kwargs.keys() - _GROUP_OPTIONS
        if unknown:
            raise SettingError(f"PartialState got {', '.join(unknown)}, but it takes cpu, {', '.join(_GROUP_OPTIONS)}.")
        joined = process.init(cpu, **kwargs)
        uses_deepspeed = USE_DEEPSPEED.resolve().value
        if uses_deepspeed:
            joined = connected(joined)
        self._set_rank(joined)
        self.backend = joined.backend
        self.distributed_type = distributed_type_for(self.device, self.num_processes)
        if uses_deepspeed:
            self.distributed_type = DistributedType.DEEPSPEED
        self.debug = DEBUG.resolve().value
        self.fork_launched = False
        PartialState._shared_state.update(vars(self))

    def __repr__(self) -> str:
        backend = f", backend {self.backend}" if self.backend else ""
        return (
            f"{self.distributed_type.value}: process {self.process_index} of {self.num_processes} "
            f"(local {self.local_process_index}) on {self.device}{backend}"
        )

    @staticmethod
    def _reset_state() -> None:
        """Let the next state choose its device afresh. The group and existing objects are untouched."""
        PartialState._shared_state.clear()
        process.unsettle_device()

    @property
    def initialized(self) -> bool:
        """Always true: an instance is complete from the start, and stays so."""
        return True

    @property
    def default_device(self) -> torch.device:
        """The best kind of device that this node has."""
        return torch.device(accelerator_type() or "cpu")

    def set_device(self) -> None:
        """Make `device` torch's current device."""
        if self.device.index is not None and self.device.type != "xla":
            torch.accelerator.set_device_index(self.device.index)

    def destroy_process_group(self, group: dist.ProcessGroup | None = None) -> None:
        """Destroy a process group.

        Args:
            group: The group to destroy. The default is the group of all ranks.
        """
        if group is None:
            process.destroy()
        else:
            dist.destroy_process_group(group)
