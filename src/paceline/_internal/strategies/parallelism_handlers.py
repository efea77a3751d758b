"""The options of each kind of parallelism, which `ParallelismConfig` takes as its handlers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paceline._internal.core.errors import SettingError
from paceline._internal.core.settings import Setting
from paceline._internal.core.settings import parallelism as settings


def setting_named(name: str) -> Setting[Any]:
    found: Setting[Any] = getattr(settings, name.upper())
    return found


def resolve_fields(owner: object, *names: str) -> None:
    for name in names:
        setattr(owner, name, setting_named(name).resolve(getattr(owner, name)).value)


@dataclass
class TorchTensorParallelConfig:
    """Options of tensor parallelism.

    Args:
        enable_async_tp: Overlap its communication with matrix products. Not supported.
        plan: How to split each layer, by name patterns such as `{"blocks.*.up": "colwise"}`. A value may also be a
            `ParallelStyle` of torch's. Default: the plan that a transformers model carries.
    """

    enable_async_tp: bool = False
    plan: Mapping[str, Any] | None = None


@dataclass
class TorchContextParallelConfig:
    """Options of context parallelism.

    Args:
        cp_comm_strategy: How keys and values travel in ring attention: `allgather` or `alltoall`.
    """

    cp_comm_strategy: str | None = None

    def __post_init__(self) -> None:
        resolve_fields(self, "cp_comm_strategy")


@dataclass
class TorchExpertParallelConfig:
    """Options of expert parallelism.

    Args:
        plan: Name patterns of the modules that hold the experts, such as `["blocks.*.moe.experts"]`, or a mapping from
            patterns to transformers' styles. Default: the plan that a transformers model carries.
        aux_loss_over_ranks: Compute a transformers model's load-balancing loss over the batches of all ranks together,
            and not for each batch by itself.
    """

    plan: Mapping[str, str] | Sequence[str] | None = None
    aux_loss_over_ranks: bool = False

    def __post_init__(self) -> None:
        self.plan = [self.plan] if isinstance(self.plan, str) else self.plan


@dataclass
class TorchPipelineParallelConfig:
    """Options of pipeline parallelism. Those left out come from the launcher's `--parallelism_config_pp_*`.

    Args:
        schedule: `1f1b`, the default, or `interleaved`, which gives each rank several smaller stages.
        num_microbatches: The most parts that a batch is cut into. Default: four times `pp_size`.
        stages_per_rank: With the interleaved schedule. Default: 2.
        split_points: The names of the blocks that begin the second and later stages. Default: balance their costs.
        shared_modules: The names of modules or weights that every rank holds, because several stages use them.
        return_outputs: Give every rank the model's other outputs, such as the logits, in training too. They take
            memory, and no gradient.
    """

    schedule: str | None = None
    num_microbatches: int | None = None
    stages_per_rank: int | None = None
    split_points: Sequence[str] | None = None
    shared_modules: Sequence[str] | None = None
    return_outputs: bool | None = None

    def __post_init__(self) -> None:
        for name in (each.name for each in dataclasses.fields(self)):
            value = setting_named(f"pp_{name}").resolve(getattr(self, name)).value
            setattr(self, name, value.split(",") if value and name in ("split_points", "shared_modules") else value)
        if (self.stages_on_each_rank > 1) != (self.schedule == "interleaved"):
            raise SettingError(
                f"stages_per_rank={self.stages_per_rank} does not fit the schedule {self.schedule}. The interleaved "
                "one takes 2 or more, and 1f1b has 1."
            )

    @property
    def stages_on_each_rank(self) -> int:
        return self.stages_per_rank or (2 if self.schedule == "interleaved" else 1)


@dataclass
class DeepSpeedSequenceParallelConfig:
    """Options of DeepSpeed's Ulysses. Those left out come from the launcher's `--parallelism_config_sp_*`.

    Args:
        sp_seq_length: The length of every sequence, if they all have one.
        sp_seq_length_is_variable: Whether batches may have sequences of different lengths.
        sp_attn_implementation: The attention kernel, such as `sdpa`. Default: the model's own.
        sp_allow_recurrent_layers: Accept a model with recurrent layers, which must pass their state between ranks.
        sp_disable_in_eval: Do not split sequences while the model is in evaluation mode.
    """

    sp_seq_length: int | None = None
    sp_seq_length_is_variable: bool | None = None
    sp_attn_implementation: str | None = None
    sp_allow_recurrent_layers: bool | None = None
    sp_disable_in_eval: bool | None = None

    def __post_init__(self) -> None:
        resolve_fields(self, *(each.name for each in dataclasses.fields(self)))
        if not self.sp_seq_length_is_variable and self.sp_seq_length is None:
            raise SettingError("sp_seq_length_is_variable is false, so sp_seq_length must give the one length.")
