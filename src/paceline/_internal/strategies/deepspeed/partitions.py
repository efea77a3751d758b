"""Where an engine's optimizer keeps its master weights, and which parts of which parameters they are."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paceline._internal.core.errors import UnsupportedError


class Fragment(NamedTuple):
    """`numel` elements of the flattened parameter, from `start` on, lie in the master from `offset` on."""

    parameter: Any
    start: int
    offset: int
    numel: int


class Partition(NamedTuple):
    """One tensor that `optimizer` updates on this rank, as a member of its parameter group number `group`."""

    master: torch.Tensor
    optimizer: Any
    group: int
    fragments: list[Fragment]


def partitions_of(engine: Any) -> list[Partition]:
    """All of this rank's. Without ZeRO and 16-bit weights, the masters are the parameters themselves."""
    wrapper, inner = engine.optimizer, getattr(engine.optimizer, "optimizer", engine.optimizer)
    if getattr(wrapper, "swap_optimizer", False) or engine.has_moe_layers:
        raise UnsupportedError(
            "Paceline cannot reach the optimizer's state with DeepSpeed's NVMe offload or its experts. Offload to the "
            "CPU instead, and use ParallelismConfig(ep_size=...) for experts."
        )
    if engine.zero_optimization_partition_weights():
        return [_stage_3(wrapper, index) for index in range(len(wrapper.fp16_groups))]
    if hasattr(wrapper, "real_dp_process_group"):
        return [_stage_1_or_2(wrapper, index) for index in range(len(inner.param_groups))]
    found = []
    for index, group in enumerate(inner.param_groups):
        parameters = group["params"] if wrapper is inner else wrapper.fp16_groups[index]
        if hasattr(wrapper, "fp32_groups_flat"):
            found.append(Partition(group["params"][0], inner, index, _in_a_row(parameters)))
        else:
            pairs = zip(group["params"], parameters, strict=True)
            found += [Partition(master, inner, index, _in_a_row([parameter])) for master, parameter in pairs]
    return found


def partition_count(engine: Any) -> int:
    """Over how many ranks the optimizer's state is sharded, or 0 if it is not."""
    group = getattr(engine.optimizer, "dp_process_group", None)
    is_sharded = engine.zero_optimization() or hasattr(engine.optimizer, "real_dp_process_group")
    return dist.get_world_size(group) if is_sharded else 0


def _stage_3(wrapper: Any, index: int) -> Partition:
    rank, offset, fragments = dist.get_rank(wrapper.dp_process_group), 0, []
    for parameter in wrapper.fp16_groups[index]:
        size = parameter.partition_numel()
        if (numel := min(size, parameter.ds_numel - rank * size)) > 0:  # The last shards are padded.
            fragments.append(Fragment(parameter, rank * size, offset, numel))
        offset += size
    stays_on_device = wrapper.offload_optimizer and wrapper.subgroup_to_device[index] != "cpu"
    optimizer = wrapper.backup_optimizer if stays_on_device else wrapper.optimizer
    master = wrapper.fp32_partitioned_groups_flat[index]
    return Partition(master, optimizer, wrapper.sub_group_to_group_id[index], fragments)


def _stage_1_or_2(wrapper: Any, index: int) -> Partition:
    """DeepSpeed's own `_hp_mapping` overlooks the order that `round_robin_gradients` gives the parameters."""
    parameters = (getattr(wrapper, "round_robin_bit16_groups", None) or wrapper.bf16_groups)[index]
    paddings = getattr(wrapper, "round_robin_bit16_padding", None)
    master = wrapper.optimizer.param_groups[index]["params"][0]
    begins, fragments = -dist.get_rank(wrapper.real_dp_process_group[index]) * master.numel(), []
    for number, parameter in enumerate(parameters):
        first, last = max(begins, 0), min(begins + parameter.numel(), master.numel())
        if first < last:
            fragments.append(Fragment(parameter, first - begins, first, last - first))
        begins += parameter.numel() + (paddings[index][number] if paddings else 0)
    return Partition(master, wrapper.optimizer, index, fragments)


def _in_a_row(parameters: list[torch.Tensor]) -> list[Fragment]:
    offset, fragments = 0, []
    for parameter in parameters:
        fragments.append(Fragment(parameter, 0, offset, parameter.numel()))
        offset += parameter.numel()
    return fragments
