"""Checking that saved state fits its object. Each function returns another, which then puts the state in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from paceline._internal.checkpoint import dcp
from paceline._internal.checkpoint.errors import CheckpointError
from paceline._internal.checkpoint.resharding import Stored
from paceline._internal.checkpoint.serialization import identity
from paceline._internal.checkpoint.training_state import bare
from paceline._internal.optim.optimizer import AcceleratedOptimizer
from paceline._internal.optim.zero1.sharded_optimizer import sharded_state_of
from paceline._internal.runtime import xla
from paceline._internal.strategies.unwrap import without_compile_prefix

Apply = Callable[[], Any]


def fit_model(model: nn.Module, stored: Stored, options: dict[str, Any]) -> Apply:
    module = bare(model)
    live = xla.state_dict_on_host(module)
    live_name = without_compile_prefix({name: name for name in live})
    renamed = {
        name: live_name.get(clean, name) for name in stored.outline for clean in without_compile_prefix({name: 0})
    }
    outline = {renamed[name]: value for name, value in stored.outline.items()}
    saved_as = {identity(live[name]): name for name in outline if name in live}
    aliases = {
        name: saved_as[key] for name in live if name not in outline and (key := identity(live[name])) in saved_as
    }
    _check_names_and_shapes(module, live, outline, set(aliases), options.get("strict", True), stored.source)

    vacant = next((name for name in outline if getattr(live.get(name), "is_meta", False)), None)
    if vacant is not None and not options.get("assign"):
        raise CheckpointError(
            f"{vacant} is on the meta device, so it has no memory to load into. Nothing was loaded. Call "
            "model.to_empty(device=...) before building the optimizer, or use load_checkpoint_and_dispatch."
        )

    def destination(address: dcp.Address, saved: torch.Tensor) -> Any:
        target = live.get(renamed[address[0]]) if len(address) == 1 else None
        return target if dcp.is_dtensor(target) else None

    def apply() -> None:
        loaded = stored.laid_out(destination if dcp.is_sharded(live) else None)
        state = type(live)((renamed[name], value) for name, value in loaded.items())
        state.update({alias: state[name] for alias, name in aliases.items()})
        # Modules read their version from here, and safetensors does not keep it.
        vars(state).update(getattr(loaded, "__dict__", None) or vars(live))
        module.load_state_dict(state, **options)

    return apply


def fit_optimizer(optimizer: AcceleratedOptimizer, stored: Stored) -> Apply:
    groups = stored.outline.get("param_groups") if isinstance(stored.outline, Mapping) else None
    parameter_at: dict[Any, Any] = {}
    if groups is not None:
        saved, now = ([len(group["params"]) for group in each] for each in (groups, optimizer.param_groups))
        if saved != now:
            raise CheckpointError(
                f"{stored.source} is of an optimizer whose groups have {saved} parameters, and this one's have {now}. "
                "Nothing was loaded. Build the optimizer as the run that saved it did."
            )
        parameter_at = dict(zip((i for group in groups for i in group["params"]), optimizer.parameters(), strict=True))

    def destination(address: dcp.Address, saved: torch.Tensor) -> Any:
        parameter = parameter_at.get(address[1]) if address[0] == "state" and len(address) > 2 else None
        if parameter is None or not dcp.is_dtensor(parameter) or address[-1] == "step":
            return None
        if saved.shape == parameter.shape:
            return torch.zeros_like(parameter, dtype=saved.dtype)
        return dcp.replicated_beside(parameter, saved) if saved.ndim else None

    share = sharded_state_of(optimizer)
    if share is not None:
        stored.outline = share.own_part(stored.outline)
    is_sharded = share is not None or any(map(dcp.is_dtensor, optimizer.parameters()))
    return lambda: optimizer.load_state_dict(stored.laid_out(destination if is_sharded else None))


def fit_object(owner: Any, stored: Stored, may_be_sharded: bool) -> Apply:
    def apply() -> None:
        live: dict[dcp.Address, Any] = {}
        if may_be_sharded:
            dcp.map_tensors(live.setdefault, owner.state_dict())

        def destination(address: dcp.Address, saved: torch.Tensor) -> Any:
            return torch.zeros_like(live[address]) if dcp.is_dtensor(live.get(address)) else None

        owner.load_state_dict(stored.laid_out(destination if dcp.is_sharded(live) else None))

    return apply


def _check_names_and_shapes(
    module: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any], aliases: set[str], strict: bool, source: str
) -> None:
    # A module with its own way of loading may well expect other names and shapes than it has now.
    adaptable = tuple(
        f"{name}." if name else ""
        for name, each in module.named_modules()
        if not each._load_from_state_dict.__module__.startswith("torch.nn.")
    )
    faults = []
    for name in dict.fromkeys([*live, *saved]):
        if name.startswith(adaptable) or name in aliases:
            continue
        if name not in saved or name not in live:
            faults += [f"{name} is only in the {'file' if name in saved else 'model'}"] * strict
        elif _has_shape(live[name]) and _has_shape(saved[name]) and live[name].shape != saved[name].shape:
            faults.append(
                f"{name} is {tuple(saved[name].shape)} in the file and {tuple(live[name].shape)} in the model"
            )
    if faults:
        more = f"; and {len(faults) - 5} more" * (len(faults) > 5)
        raise CheckpointError(
            f"{source} does not fit the model: {'; '.join(faults[:5])}{more}. Nothing was loaded. Build the model as "
            "the run that saved it did or, to pass over names that differ, give strict=False."
        )


def _has_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
