"""Splitting one model over the mesh, a unit at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard

from paceline._internal.core.settings import conflict
from paceline._internal.core.torch_private.fsdp import mark_as_managed
from paceline._internal.core.torch_private.module import is_batch_or_instance_norm
from paceline._internal.precision.policy import Precision
from paceline._internal.runtime import rng
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.runtime.distributed.mesh import Mesh
from paceline._internal.strategies.ddp.comm_hooks import reduce_shards_in_8_bits
from paceline._internal.strategies.fsdp.activation_checkpoint import recompute_activations
from paceline._internal.strategies.fsdp.expert_plan import ExpertPlan
from paceline._internal.strategies.fsdp.param_init import Weights
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin
from paceline._internal.strategies.fsdp.submodule_calls import gather_for_submodule_calls
from paceline._internal.strategies.fsdp.tensor_parallel import TensorPlan
from paceline._internal.strategies.fsdp.weight_reads import gather_for_weight_reads
from paceline._internal.strategies.fsdp.wrap_policy import find_units, get_parameters_from_modules
from paceline._internal.strategies.options import StrategyOptions
from paceline._internal.strategies.sharded_base import broadcast_replicated


def shard_model(
    model: nn.Module, mesh: Mesh, world: Group, precision: Precision, options: StrategyOptions, syncs: bool
) -> list[str]:
    """Returns the names of the weights that FSDP leaves whole, in a list that grows if the model gains any.

    Args:
        syncs: Start from rank 0's weights. Copies of a weight must agree, so they always do.
    """
    plugin, layout = options.fsdp_plugin, options.parallelism_config
    if plugin is not None and layout is not None:
        _check_replication(plugin, mesh)
    precision.prepare_model(model)
    experts = ExpertPlan(model, mesh, world, layout)
    has_copies = mesh.sizes["dp_replicate"] * mesh.sizes["tp"] > 1 or experts.has_copies
    peers = world if syncs or has_copies else Group(device=world.device)
    weights = Weights(model, peers, precision.dtype is not None, plugin.param_init_fn if plugin else None)
    plan = TensorPlan(model, mesh, layout.tp_handler if layout else None, experts.inside)
    units, ignored = _choose_units(model, plugin, experts) if plugin else ([], set())
    done: set[nn.Module] = set()
    whole: set[nn.Parameter] = set()
    for unit in [*units, model]:
        modules = [module for module in unit.modules() if module not in done]
        done.update(modules)
        for module in reversed(modules):
            weights.fill(module)
            plan.split(module)
            experts.split(module)
            weights.free_replaced([module])
        if plugin is not None and unit in experts.units:
            experts.shard(unit, **_options(mesh, plugin, is_root=False))
        elif plugin is not None:
            whole |= _weights_to_leave_whole(modules, ignored, plugin.mixed_precision_policy)
            to_shard = [module for module in modules if whole.isdisjoint(module.parameters(recurse=False))]
            precision.before_sharding(model, to_shard, mesh.sizes["dp_shard"] * mesh.sizes["cp"])
            fully_shard(unit, mesh=mesh.for_fsdp(), ignored_params=whole, **_options(mesh, plugin, unit is model))
        weights.free_replaced(modules)
    weights.finish()
    if peers is not world:
        broadcast_replicated([*(each for each in model.parameters() if each in whole), *model.buffers()], world)
    if plugin is not None:
        _finish_fsdp(model, plugin, units)
        if precision.reduces_in_8_bits:
            reduce_shards_in_8_bits(model)
    for axis in ("cp", "tp"):  # They work on one batch, so they must draw the same augmentations and dropout.
        if mesh.sizes[axis] > 1:
            rng.restore(mesh.group(axis).broadcast_object(rng.capture(world.device)), world.device)
    names = [name for name, parameter in model.named_parameters() if parameter in whole]
    if plugin is not None:
        from paceline._internal.strategies.fsdp.trainable import follow_changes  # It imports dynamo, which is slow.

        follow_changes(model, names, world)
    return names


def _choose_units(
    model: nn.Module, plugin: FullyShardedDataParallelPlugin, experts: ExpertPlan
) -> tuple[list[nn.Module], set[nn.Module]]:
    """FSDP's units, and the modules that hold ignored weights."""
    ignored = get_parameters_from_modules(plugin.ignored_modules, model, None)
    units = [unit for unit in find_units(model, plugin.policy_for(model), ignored) if not isinstance(unit, FSDPModule)]
    units = [unit for unit in units if unit in experts.units or unit not in experts.inside]
    if plugin.activation_checkpointing:
        recompute_activations(units, bool(plugin.activation_checkpointing_offload))
    for unit, found in experts.units.items():
        if ignored.intersection(unit.parameters()):
            raise conflict("ignored_modules", "ep_size", f"One keeps {found.name} whole, and the other spreads it.")
    units = list(dict.fromkeys([*experts.units, *units]))
    return units, {module for module in model.modules() if ignored.intersection(module.parameters(recurse=False))}


def _options(mesh: Mesh, plugin: FullyShardedDataParallelPlugin, is_root: bool) -> dict[str, Any]:
    """The arguments of `fully_shard` that the plugin decides."""
    offload = plugin.cpu_offload
    if isinstance(offload, CPUOffloadPolicy) and mesh.device_mesh.device_type == "cpu":
        offload = dataclasses.replace(offload, pin_memory=False)
    return {
        # The backward pass starts with the root, so dropping its weights would save nothing.
        "reshard_after_forward": plugin.reshard_after_forward and not is_root,
        "mp_policy": plugin.mixed_precision_policy or MixedPrecisionPolicy(),
        "offload_policy": offload,
    }


def _finish_fsdp(model: Any, plugin: FullyShardedDataParallelPlugin, units: list[nn.Module]) -> None:
    if plugin.forward_prefetch:
        for unit, following in itertools.pairwise(module for module in model.modules() if module in units):
            unit.set_modules_to_forward_prefetch([following])
    if plugin.reshard_after_forward:
        model.register_forward_hook(_reshard_unless_training)
    mark_as_managed(model)
    gather_for_submodule_calls(model)
    gather_for_weight_reads(model, getattr(plugin.mixed_precision_policy, "param_dtype", None) is not None)


def _check_replication(plugin: FullyShardedDataParallelPlugin, mesh: Mesh) -> None:
    name, sizes = getattr(plugin.sharding_strategy, "name", ""), mesh.sizes
    if (name == "NO_SHARD" and sizes["dp_shard"] > 1) or ("HYBRID" in name and sizes["dp_replicate"] == 1):
        raise conflict(
            f"sharding_strategy={name}",
            f"dp_replicate_size={sizes['dp_replicate']}, dp_shard_size={sizes['dp_shard']}",
            "Remove the strategy: the sizes say what is sharded.",
        )


def _reshard_unless_training(model: Any, args: Any, output: Any) -> None:
    if not torch.is_grad_enabled():
        model.reshard()


def _weights_to_leave_whole(modules: Sequence[nn.Module], ignored: set[nn.Module], policy: Any) -> set[nn.Parameter]:
    """Those that the user ignores, and those that FSDP cannot take."""
    casts = policy is not None and policy.param_dtype not in (None, torch.float32)
    whole, others = set(), []
    for module in modules:
        # Running statistics stay in fp32, and batch norm refuses weights of another dtype.
        stays = module in ignored or (casts and is_batch_or_instance_norm(module))
        for parameter in module.parameters(recurse=False):
            if stays or parameter.ndim == 0:
                whole.add(parameter)
            elif parameter.requires_grad:
                others.append(parameter)
    sizes: Counter[torch.dtype] = Counter()
    for parameter in others:
        sizes[parameter.dtype] += parameter.numel()
    return whole | {each for each in others if each.dtype != sizes.most_common(1)[0][0]}
