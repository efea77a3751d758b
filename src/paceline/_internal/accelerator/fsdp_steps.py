"""Single steps of sharding with FSDP, for trainers that take them themselves."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import distribute_tensor

from paceline._internal.accelerator.base import AcceleratorBase
from paceline._internal.core.errors import SettingError
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.strategies.fsdp.activation_checkpoint import recompute_activations
from paceline._internal.strategies.fsdp.param_init import names_by_parameter
from paceline._internal.strategies.fsdp.plugin import FullyShardedDataParallelPlugin
from paceline._internal.strategies.fsdp.wrap_policy import find_units, get_parameters_from_modules
from paceline._internal.strategies.state.model_tensors import bare, reshard
from paceline._internal.strategies.state.whole import BroadcastState

_WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def fsdp2_prepare_model(accelerator: AcceleratorBase, model: nn.Module) -> nn.Module:
    """Shard a model in place, as `prepare` does, but keep it out of checkpoints. That suits a reference model.

    Args:
        accelerator: An Accelerator with an FSDP plugin.
        model: The model. If it is sharded already, it stays as it is.
    """
    _plugin_of(accelerator, "fsdp2_prepare_model")
    strategy = accelerator._strategy
    return model if strategy.is_prepared(model) else strategy.prepare_model(model, [], True, False)


def fsdp2_prepare_auto_wrap_policy(
    fsdp2_plugin: FullyShardedDataParallelPlugin, model: nn.Module
) -> Callable[[nn.Module], bool] | None:
    """A function that says whether a module of the model is one of FSDP's units, or None if the model is one unit.

    Args:
        fsdp2_plugin: The plugin with the wrap policy.
        model: The model.
    """
    units = set(_units(fsdp2_plugin, model))
    return units.__contains__ if units else None


def fsdp2_apply_ac(accelerator: AcceleratorBase, model: nn.Module) -> nn.Module:
    """Recompute the activations of FSDP's units in the backward pass. The model is changed in place, and returned.

    Args:
        accelerator: An Accelerator with an FSDP plugin.
        model: The model.
    """
    plugin = _plugin_of(accelerator, "fsdp2_apply_ac")
    recompute_activations(_units(plugin, bare(model)), bool(plugin.activation_checkpointing_offload))
    return model


def fsdp2_load_full_state_dict(
    accelerator: AcceleratorBase, model: nn.Module, full_sd: Mapping[str, Any], cpu_offload: bool = False
) -> nn.Module:
    """Give a sharded model rank 0's whole weights, one tensor at a time, and return it. Every rank must call this.

    Args:
        accelerator: The Accelerator.
        model: The sharded model, which may be on the meta device.
        full_sd: The state dict. Only rank 0's is read.
        cpu_offload: Put the shards of a model on the meta device on the CPU, as FSDP's offloading needs.
    """
    module, world = bare(model), accelerator._strategy.process.world
    saved = BroadcastState(fsdp2_canonicalize_names(full_sd) if world.rank == 0 else {}, "full_sd", world)
    reshard(module)
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            names.setdefault(tensor, []).append(name)
    sources = {tensor: _source_of(tensor, aliases, saved.outline) for tensor, aliases in names.items()}
    assigned: dict[str, torch.Tensor] = {}
    for tensor, source in sources.items():
        value = saved.receive((source,)).to(tensor.dtype)
        if is_dtensor(tensor):
            shard = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
            value = shard.to("cpu" if cpu_offload else world.device, copy=True)  # A view would keep the whole alive.
        if not tensor.is_meta:
            tensor.detach().copy_(value)
            continue
        if isinstance(tensor, nn.Parameter):
            value = nn.Parameter(value, tensor.requires_grad)
        assigned |= dict.fromkeys(names[tensor], value)
    module.load_state_dict(assigned, strict=False, assign=True)  # FSDP's hook then takes up the new shards.
    return model


def _source_of(tensor: torch.Tensor, aliases: list[str], saved: Mapping[str, Any]) -> str:
    source = next((name for name in fsdp2_canonicalize_names(dict.fromkeys(aliases)) if name in saved), None)
    if source is None or saved[source].shape != tensor.shape:
        raise SettingError(f"Rank 0's full_sd has no {aliases[0]} of shape {tuple(tensor.shape)}. Pass this model's.")
    return source


def fsdp2_switch_optimizer_parameters(optimizer: torch.optim.Optimizer, mapping: Mapping[int, torch.Tensor]) -> None:
    """Point an optimizer that has not stepped yet at other parameters, in place.

    Args:
        optimizer: The optimizer.
        mapping: Each new parameter by the old one's `data_ptr()`, or by its `id` if that is on the meta device. A
            missing one raises a `KeyError`, and nothing changes.
    """
    keys = [[_key_of(old) for old in group["params"]] for group in optimizer.param_groups]
    if any(key not in mapping for group in keys for key in group):
        raise KeyError("The optimizer has a parameter that the mapping lacks, and that would never be trained.")
    for group, own in zip(optimizer.param_groups, keys, strict=True):
        group["params"] = [mapping[key] for key in own]


def _key_of(parameter: torch.Tensor) -> int:
    """A caller that has freed the weights already has assigned their earlier address to `data_ptr`."""
    noted: int | None = vars(parameter).get("data_ptr")
    return noted if noted is not None else id(parameter) if parameter.is_meta else parameter.data_ptr()


def fsdp2_canonicalize_names(named_params: Mapping[str, Any]) -> dict[str, Any]:
    """The same dict, with the parts that compilation and activation checkpointing add to names taken out.

    Args:
        named_params: Parameters by their names.
    """
    return {_WRAPPER_NAMES.sub("", name): value for name, value in named_params.items()}


def ensure_weights_retied(
    param_init_fn: Callable[[nn.Module], Any], model: nn.Module, device: torch.device
) -> Callable[[nn.Module], Any]:
    """Wrap a function that replaces a module's parameters, so that tied ones stay tied.

    Args:
        param_init_fn: Gives values to one module on the meta device.
        model: The model that holds the modules.
        device: Where that function puts them. The wrapper itself moves nothing.
    """
    tied = {parameter for parameter, names in names_by_parameter(model).items() if len(names) > 1}
    successors: dict[torch.Tensor, nn.Parameter] = {}

    def initialise(module: nn.Module) -> Any:
        shared = {name: each for name, each in module.named_parameters(recurse=False) if each in tied}
        result = param_init_fn(module)
        for name, old in shared.items():
            setattr(module, name, successors.setdefault(old, module.get_parameter(name)))
        return result

    return initialise if tied else param_init_fn


def _units(plugin: FullyShardedDataParallelPlugin, model: nn.Module) -> list[nn.Module]:
    return find_units(model, plugin.policy_for(model), get_parameters_from_modules(plugin.ignored_modules, model, None))


def _plugin_of(accelerator: AcceleratorBase, function: str) -> FullyShardedDataParallelPlugin:
    plugin = accelerator._strategy.options.fsdp_plugin
    if plugin is None:
        raise SettingError(f"{function} needs FSDP. Pass Accelerator(fsdp_plugin=...), or launch with --use_fsdp.")
    return plugin
