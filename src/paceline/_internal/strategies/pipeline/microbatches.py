"""Cutting the arguments of a model's call into micro-batches."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.strategies.pipeline.outputs import leaves_of, map_leaves

_MAIN_INPUTS = ("input_ids", "inputs_embeds")
_PER_LAYER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


@dataclass(frozen=True)
class Batch:
    """The arguments of one call. A tensor whose first dimension is `rows` has a row for each sample."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: int

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Batch:
        tensors = leaves_of([*map(kwargs.get, _MAIN_INPUTS), args, kwargs], torch.Tensor)
        rows = next((len(each) for each in tensors if each.ndim), 0)
        if not rows:
            raise UnsupportedError(
                "A pipeline cuts a batch along the first dimension of its tensors, and this call has no such tensor, "
                "or an empty one. Pass tensors, or lists and dicts of them."
            )
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise UnsupportedError(
                "An input of the model requires a gradient, and a pipeline gives gradients to its own weights only. "
                "Detach the input, or make whatever computes it a part of the model."
            )
        return cls(args, dict(sorted(kwargs.items())), rows)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return leaves_of((self.args, self.kwargs), torch.Tensor)

    def signature(self) -> str:
        """Equal for calls that differ in their sizes and numbers only."""

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return leaf.dtype, leaf.ndim
            return leaf if leaf is None or isinstance(leaf, bool) else type(leaf)

        # A word such as reduction="sum" may change what the loss is. Longer texts are data.
        words = [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, str) and each.isidentifier()]
        return repr((list(self.kwargs), words, list(map(describe, leaves_of((self.args, self.kwargs), object)))))

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(each.shape) for each in self.tensors)

    def split(self, count: int) -> list[Batch]:
        """At most so many parts, the larger ones first."""
        count = min(count, self.rows)
        sizes = [self.rows // count + (index < self.rows % count) for index in range(count)]
        return [self.take(slice(end - size, end)) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]

    def two_samples(self) -> list[int]:
        """The first and the last, of those that have labels if any do."""
        labels, rows = self.kwargs.get("labels"), []
        if isinstance(labels, torch.Tensor) and labels.shape[:1] == (self.rows,) and labels.is_signed():
            rows = (labels != -100).reshape(self.rows, -1).any(1).nonzero().flatten().tolist()
        return [rows[0], rows[-1]] if len(rows) > 1 else [0, -1]

    def take(self, rows: slice | Sequence[int]) -> Batch:
        def cut(leaf: Any) -> Any:
            return leaf[rows] if isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (self.rows,) else leaf

        count = len(range(self.rows)[rows] if isinstance(rows, slice) else rows)
        return Batch(map_leaves(cut, self.args), map_leaves(cut, self.kwargs), count)


def refuse_per_layer_work(config: object, kwargs: Mapping[str, Any]) -> None:
    """A transformers model would quietly return these for one stage's layers only."""
    for name in _PER_LAYER_OUTPUTS:
        if getattr(config, name, False) if kwargs.get(name) is None else kwargs[name]:
            effect = ", and with it the router's auxiliary loss," * (name == "output_router_logits")
            raise UnsupportedError(
                f"{name}{effect} needs results of every layer, and in a pipeline no rank has them all. Set it to "
                "False, in the call and in model.config, or train without pp_size."
            )
    if any(kwargs.get(name) is not None for name in ("past_key_values", "cache")):
        raise no_generation()


def no_generation() -> UnsupportedError:
    return UnsupportedError(
        "A model that is split by pp_size keeps no key-value cache, and cannot generate. Save it with "
        "accelerator.save_model, and load it for generation with a device_map."
    )
