"""Putting the ranks' shards of an optimizer's state together. All ranks call each function."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from paceline._internal.core.nested import recursively_apply
from paceline._internal.runtime.distributed.group import Group


def whole_outline(own: Mapping[Any, Any], group: Group) -> dict[Any, Any]:
    """The state of all parameters, with a meta tensor in place of each tensor."""
    return _merged(_outlines(own, group))


def gather_state(own: Mapping[Any, Any], group: Group, is_wanted: bool) -> dict[Any, Any] | None:
    """A copy on the CPU. It travels a tensor at a time, so the device needs little room."""

    def fetch(source: int, tensor: torch.Tensor) -> torch.Tensor | None:
        if source == group.rank:
            arrived = tensor.detach().to(group.device).contiguous()
        else:
            arrived = torch.empty(tensor.shape, dtype=tensor.dtype, device=group.device)
        if arrived.numel():
            group.broadcast(arrived, source)
        return arrived.to("cpu", copy=source == group.rank) if is_wanted else None

    shards = [
        recursively_apply(functools.partial(fetch, source), dict(own) if source == group.rank else outline)
        for source, outline in enumerate(_outlines(own, group))
    ]
    return _merged(shards) if is_wanted else None


def _outlines(own: Mapping[Any, Any], group: Group) -> list[dict[Any, Any]]:
    outline = recursively_apply(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), dict(own))
    return group.all_gather_object("consolidate_state_dict", outline)


def _merged(shards: list[dict[Any, Any]]) -> dict[Any, Any]:
    entries = [entry for shard in shards for entry in shard.items()]
    return dict(sorted(entries, key=lambda entry: entry[0] if isinstance(entry[0], int) else -1))
