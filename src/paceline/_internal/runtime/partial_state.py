"""`PartialState`: the process's rank and device, for code that trains nothing."""

from __future__ import annotations

import os
from collections.abc import Mapping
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
_RANK = ("device", "num_processes", "process_index", "local_process_index")


class PartialState(RankHelpers):
    """Connects this process to the others, if it is not yet, and describes it.

    Args:
        cpu: Use the CPU even where there is an accelerator.
        **kwargs: `backend`, `init_method` and `timeout` of the process group.
    """

    # transformers takes an empty dict here to mean that nothing has been set up.
    _shared_state: ClassVar[dict[str, Any]] = {}
    _fixed: ClassVar[Mapping[str, str]] = {
        **RankHelpers._fixed,
        "backend": "Pass InitProcessGroupKwargs(backend=...) to the first Accelerator.",
        "fork_launched": RankHelpers._fixed["num_processes"],
    }
    backend: str | None
    distributed_type: DistributedType
    debug: bool
    fork_launched: bool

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
        kind = DistributedType.DEEPSPEED if uses_deepspeed else distributed_type_for(self.device, self.num_processes)
        own = {"backend": joined.backend, "distributed_type": kind, "debug": DEBUG.resolve().value}
        ranks = {name: getattr(self, name) for name in _RANK}
        PartialState._shared_state.update(ranks | own, fork_launched=False)
        vars(self).update(PartialState._shared_state)  # With whatever a script has put on an earlier instance.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "debug":  # The collectives belong to no state, and read the setting.
            os.environ[str(DEBUG.env)] = str(bool(value)).lower()
        elif type(self) is PartialState and PartialState._shared_state and name not in self._fixed:
            PartialState._shared_state[name] = value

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
