"""A model's own tensors, under the names that it has without any wrapper."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from paceline._internal.core.torch_private.module import EXTRA_STATE_KEY
from paceline._internal.strategies.unwrap import extract_model_from_parallel, fsdp_units, without_compile_prefix


def bare(model: nn.Module) -> nn.Module:
    return extract_model_from_parallel(model, keep_torch_compile=False)


def reshard(model: nn.Module) -> None:
    """Drop the gathered weights that a forward pass under FSDP has left in place of the shards."""
    for unit in fsdp_units(model):
        unit.reshard()


def live_tensors(model: nn.Module) -> dict[str, Any]:
    """A state dict that holds the parameters themselves, so that tied weights are one object."""
    reshard(model)
    return without_compile_prefix(bare(model).state_dict(keep_vars=True))


def is_extra_state(name: str) -> bool:
    """Whether the entry comes from `get_extra_state`. Even a tensor there is a new copy each time, of any shape."""
    return name.rpartition(".")[2] == EXTRA_STATE_KEY


def set_extra_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Give each module the extra state that `state` has for it."""
    modules = {f"{path}.{EXTRA_STATE_KEY}".lstrip("."): each for path, each in bare(model).named_modules()}
    for name, module in without_compile_prefix(modules).items():
        if name in state:
            module.set_extra_state(state[name])
