"""Checking that saved state fits its object, before anything is changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from paceline._internal.checkpoint.errors import CheckpointError, ModelMismatchError
from paceline._internal.checkpoint.serialization import identity
from paceline._internal.core.torch_private.module import has_custom_loading
from paceline._internal.optim.state import state_mismatch
from paceline._internal.strategies.state.elsewhere import is_elsewhere
from paceline._internal.strategies.state.model_tensors import bare, is_extra_state
from paceline._internal.strategies.state.saved import SavedState
from paceline._internal.strategies.unwrap import without_compile_prefix

_FAULTS_SHOWN = 5


def match_names(live: Mapping[str, Any], saved: SavedState) -> dict[str, str]:
    """For each name that the file can fill, its name there. A file holds tied weights under one of their names."""
    sources = without_compile_prefix({name: name for name in saved.outline})
    tensors = {name: identity(each) for name, each in live.items() if isinstance(each, torch.Tensor)}
    saved_as = {tensors[name]: source for name, source in sources.items() if name in tensors}
    return sources | {name: saved_as[key] for name, key in tensors.items() if name not in sources and key in saved_as}


def self_loading_modules(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of modules with their own way of loading, which may expect other names and shapes than theirs."""
    modules = {f"{name}." if name else "": each for name, each in bare(model).named_modules()}
    return tuple(prefix for prefix, each in without_compile_prefix(modules).items() if has_custom_loading(each))


def check_model(
    live: Mapping[str, Any], saved: SavedState, strict: bool = True, unchecked: tuple[str, ...] = ()
) -> dict[str, str]:
    """Compare names and shapes, except under the prefixes in `unchecked`. Returns `match_names`."""
    sources, faults = match_names(live, saved), []
    for name in {**live, **sources}:
        if name.startswith(unchecked):
            continue
        if name not in sources or name not in live:
            faults += [f"{name} is only in the {'file' if name in sources else 'model'}"] * strict
            continue
        theirs, own = saved.outline[sources[name]], live[name]
        if _has_shape(own) and _has_shape(theirs) and own.shape != theirs.shape and not is_extra_state(name):
            faults.append(f"{name} is {tuple(theirs.shape)} in the file and {tuple(own.shape)} in the model")
    if faults:
        more = f"; and {len(faults) - _FAULTS_SHOWN} more" * (len(faults) > _FAULTS_SHOWN)
        raise ModelMismatchError(
            f"{saved.source} does not fit the model: {'; '.join(faults[:_FAULTS_SHOWN])}{more}. Nothing was loaded. "
            "Build the model as the run that saved it did or, to ignore names that differ, give load_state "
            "strict=False."
        )
    return sources


def require_memory(live: Mapping[str, Any], sources: Mapping[str, str]) -> None:
    for name in sources:
        if getattr(live.get(name), "is_meta", False) and not is_elsewhere(live[name]):
            raise CheckpointError(
                f"{name} is on the meta device, so it has no memory to load into. Nothing was loaded. Call "
                "model.to_empty(device=...) before building the optimizer, or use load_checkpoint_and_dispatch."
            )


def check_optimizer(optimizer: Any, saved: SavedState) -> None:
    groups = saved.outline.get("param_groups") if isinstance(saved.outline, Mapping) else None
    if groups is None:
        return
    theirs, own = ([len(group["params"]) for group in each] for each in (groups, optimizer.param_groups))
    if theirs != own:
        raise CheckpointError(
            f"{saved.source} is of an optimizer whose groups have {theirs} parameters, and this one's have {own}. "
            "Nothing was loaded. Build the optimizer as the run that saved it did. If the script adds groups as it "
            "goes, accelerator.saved_position() says beforehand how far that run had come."
        )
    mismatch = state_mismatch(getattr(optimizer, "optimizer", optimizer), saved.outline)
    if mismatch is not None:
        raise CheckpointError(f"{saved.source} does not fit this optimizer. {mismatch}")


def _has_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
