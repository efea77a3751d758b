"""transformers' load-balancing loss, over the tokens of several ranks.

It is a product of two means over tokens, so the mean of the ranks' losses is not the loss of all their tokens.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.runtime.distributed.group import Group

_FUNCTION = "load_balancing_loss_func"
_ARGUMENTS = ["num_experts", "top_k", "attention_mask"]


class MeanOverRanks(torch.autograd.Function):
    """Its gradient is right however each rank goes on to weight it."""

    @staticmethod
    def forward(context: Any, value: Tensor, group: Group) -> Tensor:
        context.group = group
        return group.all_reduce(value.clone()) / group.size

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.group.all_reduce(gradient.clone()) / context.group.size, None


def balance_over(model: nn.Module, group: Group) -> None:
    """From now on, the model's auxiliary loss is that of all tokens which the group's ranks have in that call."""
    sources = _sources(model)
    if not sources:
        raise UnsupportedError(
            f"aux_loss_over_ranks replaces transformers' {_FUNCTION}, which {type(model).__name__} does not use. Leave "
            "the option out. A loss of your own can average its counts of tokens with accelerator.reduce."
        )
    undo = contextlib.ExitStack()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin(*_: Any) -> None:
        undo.enter_context(_replaced(sources, group))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def end(*_: Any) -> None:
        undo.close()

    model.register_forward_pre_hook(begin)
    model.register_forward_hook(end, always_call=True)


def balanced_over(model: nn.Module, group: Group) -> contextlib.AbstractContextManager[None]:
    """The same within a block, for a model that may have no such loss."""
    return _replaced(_sources(model), group)


def _sources(model: nn.Module) -> list[ModuleType]:
    names = {kind.__module__ for each in set(map(type, model.modules())) for kind in each.__mro__}
    found = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    found = [each for each in found if hasattr(each, _FUNCTION)]
    found = [each for each in found if list(inspect.signature(getattr(each, _FUNCTION)).parameters)[1:] == _ARGUMENTS]
    # TRL computes every model's loss with Mixtral's function.
    return found and [*found, importlib.import_module("transformers.models.mixtral.modeling_mixtral")]


@contextlib.contextmanager
def _replaced(sources: Sequence[ModuleType], group: Group) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for source in sources:
            undo.callback(setattr, source, _FUNCTION, getattr(source, _FUNCTION))
            setattr(source, _FUNCTION, functools.partial(_balance_loss, group))
        yield


def _balance_loss(
    group: Group, gate_logits: Any, num_experts: int, top_k: int = 2, attention_mask: Tensor | None = None
) -> Tensor | int:
    if not isinstance(gate_logits, tuple):
        return 0
    sums = []
    for logits in gate_logits:
        if logits.shape[-1] != num_experts:  # Jamba's dense layers.
            continue
        probabilities = logits.softmax(-1).float().reshape(-1, num_experts)
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
        real = torch.ones_like(chosen[:, :1]) if attention_mask is None else attention_mask.reshape(-1, 1).to(chosen)
        sums.append(torch.cat([(chosen * real).sum(0), (probabilities * real).sum(0), real.sum(0)]))
    joined = MeanOverRanks.apply(torch.stack(sums).sum(0), group)  # type: ignore[no-untyped-call]
    shares, probabilities = (joined[:-1] / joined[-1].detach()).chunk(2)
    loss: Tensor = num_experts * (shares.detach() * probabilities).sum()
    return loss
