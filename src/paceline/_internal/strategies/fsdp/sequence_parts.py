"""This rank's part of the sequences in one block of context parallelism, and the way back to whole ones."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline._internal.core.errors import UsageError
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.fsdp.all_to_all import exchange

# The first two are one distribution over a sequence's positions.
_NOT_BY_TOKEN = ("start_logits", "end_logits", "pooler_output", "attentions")


class Parts:
    """Each method that makes something whole is a collective of the ranks that share the sequences.

    Attributes:
        positions: Where this rank's tokens are in the whole sequences.
        buffers: The tensors that the block has cut.
        is_open: Whether the block is still running.
        loss_gets_multiplied: Whether Trainer takes the loss for one term of a sum over all processes.
        script_has_whole: Whether the code that calls the models works on whole sequences.
        needs_only_loss: Whether that code drops the other outputs, which then need not be made whole.
    """

    def __init__(self, group: Group, positions: Tensor, buffers: Sequence[Tensor]) -> None:
        self.group, self.positions, self.buffers = group, positions, buffers
        self.length, self.whole_length = len(positions), len(positions) * group.size
        self.is_open, self.loss_gets_multiplied = True, False
        self.script_has_whole = self.needs_only_loss = False

    @functools.cached_property
    def order(self) -> Tensor:
        """For each position, its place among the ranks' parts when those are laid end to end."""
        return self.group.all_gather(self.positions).flatten().argsort()

    def of_all_ranks(self, tensor: Tensor) -> Tensor:
        """Its gradient is the sum over the ranks, so the mean that FSDP takes is that of one loss on the whole."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return self.group.all_gather(tensor.contiguous())
        ones = [1] * self.group.size
        return exchange(self.group, ones, ones, tensor.expand(self.group.size, *tensor.shape))[0]

    def whole(self, part: Tensor) -> Tensor:
        """The sequence is dimension 1. A tensor that is not a part comes back as it is."""
        if part.ndim < 2 or part.shape[1] != self.length:
            return part
        return self.of_all_ranks(part).movedim(0, 1).flatten(1, 2).index_select(1, self.order.to(part.device))

    def own(self, whole: Tensor) -> Tensor:
        if whole.ndim < 2 or whole.shape[1] != self.whole_length:
            return whole
        return whole.index_select(1, self.positions.to(whole.device))

    def is_buffer(self, value: Any) -> bool:
        return any(value is each for each in self.buffers)

    def whole_outputs(self, outputs: Any, rows: int, flat: bool) -> Any:
        """`flat` says whether a tensor with two dimensions has a number for each token, and not for each class."""
        return _for_each_token(outputs, self.whole, (rows, self.length), flat)

    def own_outputs(self, outputs: Any, rows: int, flat: bool) -> Any:
        return _for_each_token(outputs, self.own, (rows, self.whole_length), flat)

    def items_of_whole(self, items: Any) -> Any:
        """The `num_items_in_batch` for a loss of whole sequences, from the one for a loss of a part."""
        return items if self.loss_gets_multiplied else items * self.group.size

    def share_of(self, whole_loss: Tensor) -> Tensor:
        return whole_loss / self.group.size if self.loss_gets_multiplied else whole_loss

    def close(self) -> None:
        self.is_open, self.buffers = False, ()

    def forbid_late_backward(self, tensor: Tensor) -> None:
        if tensor.requires_grad and not torch.compiler.is_compiling():
            tensor.register_hook(self._require_open)

    def _require_open(self, gradient: Tensor) -> None:
        if not self.is_open:
            raise UsageError(
                "The backward pass runs after its maybe_context_parallel block has ended, and attention over split "
                "sequences works only inside it. Move accelerator.backward(loss) into the `with` block."
            )


def _for_each_token(value: Any, change: Callable[[Tensor], Tensor], shape: tuple[int, int], flat: bool) -> Any:
    """Changes those of a model's outputs that have something for each token."""

    def visit(value: Any, name: str | None) -> Any:
        if name in _NOT_BY_TOKEN:
            return value
        if isinstance(value, Tensor):
            if name == "router_logits" and value.ndim == 2 and len(value) == shape[0] * shape[1]:
                return change(value.unflatten(0, shape)).flatten(0, 1)
            return change(value) if value.shape[:2] == shape and (flat or value.ndim > 2) else value
        if isinstance(value, Mapping):
            changed: Any = copy.copy(value)
            for key, each in value.items():
                changed[key] = visit(each, key)
            return changed
        if isinstance(value, (tuple, list)):
            items = [visit(each, name) for each in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value

    return visit(value, None)
