"""Noticing a loss that takes a part of a sequence for the whole, by shifting it or by pooling over it.

Both are looked for in the loss's graph. A subclass of Tensor would see more, and would break a compiled loss function.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from torch import Tensor

from paceline._internal.core.torch_private.context_parallel import length_before_last_was_dropped, shapes_around
from paceline._internal.runtime.process import Warnings
from paceline._internal.strategies.fsdp.sequence_parts import Parts

_MOST_NODES = 100  # The graph leads through the whole model.
_SUMS = ("Sum", "Mean")
_PICKS = ("Select", "Slice", "Index", "Gather", "Max", "Amax", "Logsumexp")
_LINEAR = (*_SUMS, "Add", "Sub", "Mul", "Div", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Stack", "Cat")
_IN_BLOCK = "Inside maybe_context_parallel a model's outputs cover only this rank's part of each sequence, so "
_warnings = Warnings()


def warn_if_taken_for_whole(loss: Tensor, parts: Parts) -> None:
    # A batch of pairs may have been joined.
    rows = {times * len(each) for each in parts.buffers if each.ndim > 1 for times in (1, 2)}
    waiting: deque[tuple[Any, bool]] = deque([(loss.grad_fn, True)] if loss.grad_fn and rows else [])
    seen: set[Any] = set()
    while waiting and len(seen) < _MOST_NODES:
        node, is_linear = waiting.popleft()
        if node in seen:
            continue
        seen.add(node)
        if length_before_last_was_dropped(node) == parts.length:
            _warnings.once(
                "shift",
                f"{_IN_BLOCK}shifting them with [:, :-1] pairs tokens with the wrong labels. Pass labels to the model "
                "and use its loss, or shift the labels before the block and put them among the buffers.",
            )
        elif _pools(node, rows, parts.length, is_linear):
            _warnings.once(
                "pool",
                f"{_IN_BLOCK}pooling over the tokens, or picking one of them, gives each rank another result than the "
                "whole sequence would. Use transformers' class for the head, or a PreTrainedModel of your own that is "
                "given labels, or dp_shard_size instead of cp_size.",
            )
        is_linear = is_linear and _operation(node) in _LINEAR
        waiting.extend((each, is_linear) for each, _ in node.next_functions if each is not None)


def _pools(node: Any, rows: set[int], length: int, is_linear: bool) -> bool:
    """`is_linear` says whether the loss only scales and adds the node's result."""
    if _operation(node) not in (*_SUMS, *_PICKS):
        return False
    before, after = shapes_around(node)
    if len(before) not in (2, 3) or before[0] not in rows or before[1] != length or length in before[2:]:
        return False
    if len(before) == 2 and is_linear and _operation(node) in _SUMS:  # The tokens' losses, added up row by row.
        return False
    return after in ((before[0], *before[2:]), (before[0], 1, *before[2:]))


def _operation(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]
