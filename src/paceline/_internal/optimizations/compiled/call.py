"""The arguments of one call of a block, in the form that its compiled program takes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from paceline._internal.core.torch_private.pytree import tree_flatten, tree_unflatten

Shapes = tuple[tuple[int, ...] | None, ...]
# Their first update returns the keys and values that it is given.
_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class _EmptyCache:
    """Stands for an empty layer of transformers' cache. It ignores the layer's number, so that blocks look alike."""

    def __init__(self) -> None:
        self.states: tuple[Tensor, Tensor] | None = None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.states is not None:
            raise NotImplementedError("the block writes to the key-value cache twice")
        self.states = keys, values
        return keys, values


class Call:
    """Attributes:
    is_compilable: False if the block must see a real key-value cache.
    shapes: Of each argument that is a tensor.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], cache_index: int | None) -> None:
        caches = [each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")]
        self._cache, self._index, self.stand_in = next(iter(caches), None), cache_index, _EmptyCache()
        self.is_compilable = not caches or (len(caches) == 1 and _is_empty(self._cache, cache_index))
        if caches:
            args = tuple(self.stand_in if each is self._cache else each for each in args)
            kwargs = {name: self.stand_in if each is self._cache else each for name, each in kwargs.items()}
        self.arguments = args, kwargs
        self._leaves, self._structure = tree_flatten(self.arguments)
        self.shapes: Shapes = tuple(tuple(each.shape) if type(each) is Tensor else None for each in self._leaves)

    def finish(self, outputs: Any) -> Any:
        """Write to the real cache. Older versions of transformers also return it."""
        if self._cache is None:
            return outputs
        if self.stand_in.states is not None:
            self._cache.update(*self.stand_in.states, self._index)
        if type(outputs) is tuple:
            return tuple(self._cache if each is self.stand_in else each for each in outputs)
        return outputs

    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind can share a graph for all sizes. torch makes a special case of the size 1."""
        return tuple(
            shape and (each.dtype, each.requires_grad, *(size == 1 for size in shape))
            for each, shape in zip(self._leaves, self.shapes, strict=True)
        )

    def resized(self, example: Shapes) -> Any:
        """Arguments of the same kind, with the example's sizes and no values."""
        known = {
            place: other
            for place, (shape, other) in enumerate(zip(self.shapes, example, strict=False))
            if shape and other and len(shape) == len(other)
        }
        # A tensor that the example lacks, such as a mask, has the sizes of the hidden states in another order.
        first = min(known, default=None)
        sizes = {} if first is None else dict(zip((self.shapes[first] or ())[:-1], known[first], strict=False))
        made: dict[int, Tensor] = {}
        for place, (leaf, shape) in enumerate(zip(self._leaves, self.shapes, strict=True)):
            if shape:
                pairs = zip(shape, known.get(place, [1] * len(shape)), strict=True)
                wanted = [1 if now == 1 else then if then > 1 else max(sizes.get(now, now), 2) for now, then in pairs]
                made.setdefault(id(leaf), _laid_out_like(leaf, wanted))
        return tree_unflatten([made.get(id(each), each) for each in self._leaves], self._structure)


def _is_empty(cache: Any, index: int | None) -> bool:
    if type(cache).__name__ != "DynamicCache" or not isinstance(index, int):
        return False
    layers = getattr(cache, "layers", ())[index : index + 1]
    return all(type(each).__name__ in _GROWING_LAYERS for each in layers) and not cache.get_seq_length(index)


def _laid_out_like(tensor: Tensor, shape: list[int]) -> Tensor:
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
        if tensor.stride(dim):
            strides[dim], step = step, step * shape[dim]
    empty = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    return empty.requires_grad_(tensor.requires_grad)
