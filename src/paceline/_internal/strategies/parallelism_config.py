"""`ParallelismConfig`: how many ranks each kind of parallelism gets."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import parallelism as settings
from paceline._internal.runtime import process
from paceline._internal.runtime.distributed.mesh import AXES, Mesh, mesh_of
from paceline._internal.strategies.parallelism_handlers import (
    DeepSpeedSequenceParallelConfig,
    TorchContextParallelConfig,
    TorchExpertParallelConfig,
    TorchPipelineParallelConfig,
    TorchTensorParallelConfig,
    resolve_fields,
    setting_named,
)

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SUGGESTIONS = 4
_SIZED = (*AXES, "ep")


@dataclass
class TorchTensorParallelPlugin:
    """An older way to give `ParallelismConfig(tp_size=...)`, which transformers 4 uses.

    Args:
        tp_size: How many ranks share each layer.
        torch_device_mesh: Not supported, because `prepare` builds the device mesh.
    """

    tp_size: int = 1
    torch_device_mesh: DeviceMesh | None = None

    def _merged_with(self, config: ParallelismConfig | None) -> ParallelismConfig:
        if self.torch_device_mesh is not None:
            raise SettingError(
                "torch_device_mesh is not supported. Leave it out, and read accelerator.torch_device_mesh."
            )
        if config is not None and config.tp_size != self.tp_size:
            raise SettingError(
                f"torch_tp_plugin has tp_size={self.tp_size}, but parallelism_config has {config.tp_size}. "
                "Pass only parallelism_config."
            )
        return config or ParallelismConfig(tp_size=self.tp_size)


@dataclass
class ParallelismConfig:
    """How many ranks each kind of parallelism gets.

    The sizes other than `ep_size` must multiply to the number of processes. Those left out come from the launcher, or
    are 1.

    Args:
        dp_replicate_size: Copies of the model, each with its own data.
        dp_shard_size: Ranks that shard one copy with FSDP, each with its own data.
        tp_size: Ranks that split each layer's matrices, and share their data.
        cp_size: Ranks that split each sequence, with ring attention. They also shard the weights.
        cp_backend: The implementation of context parallelism. Only `torch` exists.
        sp_size: Ranks that split each sequence, with DeepSpeed's Ulysses.
        sp_backend: The implementation of sequence parallelism. Only `deepspeed` exists.
        tp_handler: Options of tensor parallelism.
        cp_handler: Options of context parallelism.
        sp_handler: Options of sequence parallelism.
        ep_size: How many of the ranks that shard the weights share out the experts of a mixture. It adds no ranks.
            If `dp_shard_size` is left out, that becomes the least that `ep_size` needs.
        pp_size: Ranks that each hold some of the model's layers, as the stages of a pipeline.
        ep_handler: Options of expert parallelism.
        pp_handler: Options of pipeline parallelism.

    Example:
        ```python
        from paceline import ParallelismConfig

        config = ParallelismConfig(dp_shard_size=4, tp_size=2)
        assert config.total_size == 8  # Launch 8 processes, and pass Accelerator(parallelism_config=config).
        ```
    """

    dp_replicate_size: int = None  # type: ignore[assignment]
    dp_shard_size: int = None  # type: ignore[assignment]
    tp_size: int = None  # type: ignore[assignment]
    cp_size: int = None  # type: ignore[assignment]
    cp_backend: str | None = None
    sp_size: int = None  # type: ignore[assignment]
    sp_backend: str | None = None
    tp_handler: TorchTensorParallelConfig | None = None
    cp_handler: TorchContextParallelConfig | None = None
    sp_handler: DeepSpeedSequenceParallelConfig | None = None
    ep_size: int = None  # type: ignore[assignment]
    pp_size: int = None  # type: ignore[assignment]
    ep_handler: TorchExpertParallelConfig | None = None
    pp_handler: TorchPipelineParallelConfig | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"ep_size": 1, "pp_size": 1} | state)  # The first release's pickles have neither.

    def __post_init__(self) -> None:
        given = {axis: setting_named(f"{axis}_size").resolve(getattr(self, f"{axis}_size")) for axis in _SIZED}
        self._sources = {axis: (each.value, each.source) for axis, each in given.items()}
        resolve_fields(self, *(f"{axis}_size" for axis in _SIZED), "cp_backend", "sp_backend")
        if self.ep_enabled and not given["dp_shard"].is_given:
            self.dp_shard_size = self.ep_size // math.gcd(self.ep_size, self.cp_size)
            self._sources["dp_shard"] = self.dp_shard_size, f"from ep_size={self.ep_size}"
        if self.cp_enabled and self.sp_enabled:
            raise SettingError("cp_size and sp_size are two ways to split sequences. Keep one of them.")
        self.tp_handler = self.tp_handler or (TorchTensorParallelConfig() if self.tp_enabled else None)
        for axis in ("ep", "pp"):
            if getattr(self, f"{axis}_handler") is not None and getattr(self, f"{axis}_size") == 1:
                process.warn(f"{axis}_handler has no effect, because {axis}_size is 1. Set that size, or leave it out.")
        self.pp_handler = self.pp_handler or (TorchPipelineParallelConfig() if self.pp_enabled else None)
        self.cp_handler = self.cp_handler or (TorchContextParallelConfig() if self.cp_enabled else None)
        self.ep_handler = self.ep_handler or (TorchExpertParallelConfig() if self.ep_enabled else None)
        self.sp_handler = self.sp_handler or (DeepSpeedSequenceParallelConfig() if self.sp_enabled else None)

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, f"{axis}_size") for axis in AXES}

    @property
    def dp_replicate_enabled(self) -> bool:
        return self.dp_replicate_size > 1

    @property
    def dp_shard_enabled(self) -> bool:
        return self.dp_shard_size > 1

    @property
    def tp_enabled(self) -> bool:
        return self.tp_size > 1

    @property
    def cp_enabled(self) -> bool:
        return self.cp_size > 1

    @property
    def sp_enabled(self) -> bool:
        return self.sp_size > 1

    @property
    def ep_enabled(self) -> bool:
        return self.ep_size > 1

    @property
    def pp_enabled(self) -> bool:
        return self.pp_size > 1

    @property
    def needs_fsdp(self) -> bool:
        """Whether FSDP averages the gradients. DDP cannot do that for split layers or for stages."""
        if self.pp_enabled:
            return True
        return self.dp_shard_enabled or self.cp_enabled or (self.tp_enabled and self.dp_replicate_enabled)

    @property
    def total_size(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def data_parallel_size(self) -> int:
        return self.dp_replicate_size * self.dp_shard_size

    @property
    def non_data_parallel_size(self) -> int:
        return self.tp_size * self.cp_size * self.sp_size * self.pp_size

    @property
    def dp_dim_names(self) -> list[str]:
        return self._active("dp_replicate", "dp_shard")

    @property
    def non_dp_dim_names(self) -> list[str]:
        return self._active("tp", "cp", "sp", "pp")

    @property
    def dp_shard_cp_dim_names(self) -> list[str]:
        return self._active("dp_shard", "cp")

    @property
    def dp_cp_dim_names(self) -> list[str]:
        return self._active("dp_replicate", "dp_shard", "cp")

    @property
    def fsdp_dim_names(self) -> list[str]:
        return [*self._active("dp_replicate"), "dp_shard_cp"]

    @property
    def active_mesh_dims(self) -> list[str]:
        return self.dp_dim_names + self.non_dp_dim_names

    def to_json(self) -> dict[str, Any]:
        """The fields as plain values."""
        fields = dataclasses.asdict(self)
        if self.tp_handler is not None and self.tp_handler.plan is not None:
            fields["tp_handler"]["plan"] = {name: str(style) for name, style in self.tp_handler.plan.items()}
        return fields

    def mesh(self, joined: process.DistributedContext) -> Mesh:
        """The mesh for the sizes as they are now. The first call for them must be made on every rank.

        Args:
            joined: This rank's place in the job.
        """
        self.check(joined.rank_info.size)
        return mesh_of(joined, self.sizes)

    def build_device_mesh(self, device_type: str) -> DeviceMesh:
        """The mesh that an Accelerator with this config uses.

        Args:
            device_type: The type of this rank's device, such as `"cuda"`.
        """
        joined = process.init(cpu=device_type == "cpu")
        if joined.device.type != device_type:
            raise SettingError(f"A mesh of {device_type} devices was asked for, but this process has {joined.device}.")
        return self.mesh(joined).device_mesh

    def get_device_mesh(self, device_type: str | None = None) -> DeviceMesh:
        """The same as `build_device_mesh`.

        Args:
            device_type: Default: the type of this rank's device.
        """
        return self.build_device_mesh(device_type or process.current().device.type)

    def check(self, processes: int) -> None:
        """Raise, and suggest sizes that fit, unless the sizes multiply to the number of processes.

        Args:
            processes: The number of processes in the job.
        """
        if (self.dp_shard_size * self.cp_size) % self.ep_size:
            raise SettingError(
                f"ep_size={self.ep_size} spreads the experts over the ranks that shard the weights, so it must divide "
                f"dp_shard_size x cp_size, which is {self.dp_shard_size * self.cp_size}. Set dp_shard_size to "
                f"{self.ep_size} or a multiple of it."
            )
        if self.total_size == processes:
            return
        asked = " x ".join(self._describe(axis) for axis in self._active(*AXES)) or "A ParallelismConfig of ones"
        layouts = "; ".join(
            ", ".join(f"{axis}_size={size}" for axis, size in each.items()) or "no sizes"
            for each in self._layouts_for(processes)
        )
        raise SettingError(
            f"{asked} needs {self.total_size} process{'es' * (self.total_size > 1)}, but this run has {processes}. "
            f"Launch with --num_processes {self.total_size}, or use sizes that fit: {layouts}."
        )

    def _active(self, *axes: str) -> list[str]:
        return [axis for axis in axes if self.sizes[axis] > 1]

    def _describe(self, axis: str) -> str:
        value, source = self._sources.get(axis, (None, ""))
        return f"{axis}_size={self.sizes[axis]} ({source if value == self.sizes[axis] else 'set in code'})"

    def _layouts_for(self, processes: int) -> list[dict[str, int]]:
        """Layouts that fit, those that change the fewest sizes first."""
        axes = [axis for axis in AXES if self.sizes[axis] > 1 or axis == "dp_shard"]
        partial: list[tuple[dict[str, int], int]] = [({}, processes)]
        for axis in axes:
            partial = [
                (layout | {axis: size}, rest // size)
                for layout, rest in partial
                for size in range(1, rest + 1)
                if rest % size == 0
            ]
        fitting = [layout for layout, rest in partial if rest == 1]
        fitting = [each for each in fitting if each["dp_shard"] * each.get("cp", 1) % self.ep_size == 0] or fitting
        fitting.sort(key=lambda each: (sum(each[axis] != self.sizes[axis] for axis in axes), -each["dp_shard"]))
        return [{axis: size for axis, size in each.items() if size > 1} for each in fitting[:_SUGGESTIONS]]


def layout_from_settings() -> ParallelismConfig | None:
    is_asked = settings.USE_PARALLELISM_CONFIG.resolve().value or any(
        each.resolve().value > 1 for each in settings.SIZES
    )
    return ParallelismConfig() if is_asked else None
