"""FSDP's own whole copies of weights, which a model shows in place of its shards. This reads FSDP's private state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule


def gathered_weights(models: Iterable[nn.Module]) -> dict[torch.Tensor, torch.Tensor]:
    """From each copy that has been gathered so far to its shard."""
    return {each._unsharded_param: each.sharded_param for each in _records(models)}


def awaiting_reduction(models: Iterable[nn.Module]) -> set[torch.Tensor]:
    """The shards whose gradients FSDP still holds whole, after a backward pass that did not synchronise."""
    return {
        each.sharded_param
        for each in _records(models)
        if each.unsharded_accumulated_grad is not None or each._unsharded_param.grad is not None
    }


def _records(models: Iterable[nn.Module]) -> Iterator[Any]:
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, FSDPModule):
            unit: Any = module._get_fsdp_state()
            groups = unit._fsdp_param_groups if hasattr(unit, "_fsdp_param_groups") else [unit._fsdp_param_group]
            for group in filter(None, groups):
                yield from (each for each in group.fsdp_params if hasattr(each, "_unsharded_param"))
