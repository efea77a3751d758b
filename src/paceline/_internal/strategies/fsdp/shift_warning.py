"""Noticing `logits[:, :-1]` on a part of a sequence, which pairs tokens with the wrong labels.

It is looked for in the loss's graph. A subclass of Tensor would see more, and would break a compiled loss function.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from paceline._internal.core.torch_private.context_parallel import length_before_last_was_dropped
from paceline._internal.runtime.process import Warnings

_MARK = "paceline_part_length"
_MOST_NODES = 100  # Another term of the loss may lead through the whole model.
_MOST_STEPS = 4  # Casts and a softmax may come between the logits and the slice.
_warnings = Warnings()


def mark_parts(outputs: Any, length: int) -> None:
    for name in ("logits", "last_hidden_state") if isinstance(outputs, Mapping) else ():
        node = getattr(outputs.get(name), "grad_fn", None)
        if node is not None and outputs[name].shape[1:2] == (length,):
            node.metadata[_MARK] = length


def warn_if_shifted(loss: Tensor) -> None:
    waiting: deque[Any] = deque([loss.grad_fn])
    for _ in range(_MOST_NODES):
        node = waiting.popleft() if waiting else None
        if node is None or _MARK in node.metadata:
            continue
        length = length_before_last_was_dropped(node)
        if length is not None and length == _length_of_source(node):
            _warnings.once(
                "shift",
                "Inside maybe_context_parallel a model's outputs cover only this rank's part of each sequence, so "
                "shifting them with [:, :-1] pairs tokens with the wrong labels. Pass labels to the model and use its "
                "loss, or shift the labels before the block and put them among the buffers. Under Trainer, use "
                'inputs["shift_labels"] or a compute_loss_func.',
            )
        waiting.extend(each for each, _ in node.next_functions if each is not None)


def _length_of_source(node: Any) -> int | None:
    for _ in range(_MOST_STEPS):
        node = node.next_functions[0][0] if node.next_functions else None
        if node is None or node.name().startswith(("Transpose", "Permute")):
            break
        if _MARK in node.metadata:
            return int(node.metadata[_MARK])
    return None
