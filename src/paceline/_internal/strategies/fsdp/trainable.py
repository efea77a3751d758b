"""Following a script that changes what is trainable after `prepare`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.torch_private import fsdp
from paceline._internal.core.torch_private.dtensor import is_dtensor
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.parameter_list import ParameterList
from paceline._internal.strategies.sharded_base import broadcast_replicated


def follow_changes(model: nn.Module, whole: list[str], world: Group) -> None:
    """`whole` names the weights that are not sharded. New parameters are added to it."""
    # The hook holds the follower. A table by model would keep every model alive, since its layers refer back to it.
    model.register_forward_pre_hook(functools.partial(_before_forward, _Follower(model, whole, world)), prepend=True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(follower: _Follower, model: nn.Module, inputs: Any) -> None:
    follower.before_forward(model)


class _Follower:
    def __init__(self, model: nn.Module, whole: list[str], world: Group) -> None:
        self._list, self._whole, self._world = ParameterList(model), whole, world
        self._known = set(self._list.named.values())
        self._averaged = {self._list.named[name] for name in whole}
        self._slots = fsdp.shard_slots(model)
        self._flags = {id(shard): shard.requires_grad for shard, _ in self._shards_and_shown()}
        self._dtypes_are_stale = False

    def before_forward(self, model: nn.Module) -> None:
        for shard, shown in self._shards_and_shown():
            before = self._flags.setdefault(id(shard), shard.requires_grad)
            if not shard.requires_grad == shown.requires_grad == before:
                # After an evaluation the model may show a gathered copy, which FSDP would reset from the shard.
                flag = self._flags[id(shard)] = not before
                shard.requires_grad_(flag)
                shown.requires_grad_(flag)
                self._dtypes_are_stale = True
        if torch.is_grad_enabled():
            if self._dtypes_are_stale:
                _choose_dtypes(model)
                self._dtypes_are_stale = False
            if self._list.refresh(model):
                self._adopt_new_parameters(model)

    def _shards_and_shown(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return fsdp.shards_and_shown(self._slots)

    def _adopt_new_parameters(self, model: nn.Module) -> None:
        """They stay whole on every rank, and start from rank 0's values."""
        named, gathered = self._list.named, fsdp.gathered_weights([model])
        new = {name: each for name, each in named.items() if each not in self._known and each not in gathered}
        new = {name: each for name, each in new.items() if not is_dtensor(each)}
        taken = {shown for _, shown in self._shards_and_shown()}
        if replaced := next((name for name, each in new.items() if each in taken), None):
            raise UnsupportedError(
                f"{replaced} was replaced after prepare(), and FSDP would put the old weight back. Replace the layer "
                "that holds it, or make the change before prepare()."
            )
        broadcast_replicated(new.values(), self._world)
        self._known.update(new.values())
        self._averaged.update(new.values())
        self._whole[:] = [name for name, each in named.items() if each in self._averaged]


def _choose_dtypes(model: nn.Module) -> None:
    try:
        fsdp.choose_gradient_dtypes(model)
    except AssertionError as error:
        raise UnsupportedError(
            f"Weights of several dtypes have become trainable in one unit since prepare(): {error}. Cast them to one "
            "dtype before prepare(), or leave them trainable until then."
        ) from None
