"""The operations on logits that can wait: those that keep each position's row of classes whole and to itself."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._internal.core.torch_private.autograd import TO_COPY, UNSAFE_VIEW

_aten = torch.ops.aten
# Scaling, soft-capping and changes of type.
_SCALINGS = _aten.mul.Tensor, _aten.mul.Scalar, _aten.div.Tensor, _aten.div.Scalar
_ELEMENT_WISE = frozenset({*_SCALINGS, _aten.tanh.default, _aten.sigmoid.default, TO_COPY})
_RESHAPES = frozenset({_aten.view.default, UNSAFE_VIEW})
_SELECTIONS = frozenset({_aten.slice.Tensor, _aten.select.int})
_REORDERINGS = frozenset({_aten.transpose.int, _aten.permute.default, _aten.t.default})


class Operation(NamedTuple):
    """An operator, with its arguments after the logits."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, tensor: Tensor) -> Tensor:
        result: Tensor = self.operator(tensor, *self.args, **self.kwargs)
        return result


@dataclass(frozen=True)
class Layout:
    """Where the layer's rows lie in a tensor, and what has been done to their values.

    Attributes:
        meta: Has the tensor's shape, strides and type.
        rows: The number of each position's row, on the CPU. It has the tensor's shape, but one class.
        class_dim: The dimension of the classes.
    """

    meta: Tensor
    rows: Tensor
    class_dim: int
    element_wise: tuple[Operation, ...] = ()

    @classmethod
    def of_linear(cls, leading_shape: torch.Size, classes: int, dtype: torch.dtype) -> Layout:
        rows = torch.arange(math.prod(leading_shape), device="cpu").view(*leading_shape, 1)
        return cls(torch.empty(*leading_shape, classes, dtype=dtype, device="meta"), rows, len(leading_shape))

    def with_meta_of(self, tensor: Tensor) -> Layout:
        """An operation in place may have changed a tensor's shape, once it is built."""
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return dataclasses.replace(self, meta=meta)


def deferred(layout: Layout, step: Operation, all_rows: int, device: torch.device) -> Layout | None:
    """The layout after `step`, or `None` if it needs the values now."""
    operator, dim = step.operator, layout.class_dim
    classes = layout.meta.shape[dim]
    if operator in _ELEMENT_WISE or operator is _aten.clone.default:
        # A script may keep a small copy for long, and a lazy one would keep the layer's weight with it.
        if 2 * layout.rows.numel() < all_rows or not all(isinstance(each, (int, float)) for each in step.args):
            return None
        if step.kwargs.get("device") not in (None, device) or step.kwargs.get("pin_memory"):
            return None
        meta = step._replace(kwargs={name: each for name, each in step.kwargs.items() if name != "device"})(layout.meta)
        applied = () if operator is _aten.clone.default else (step._replace(kwargs=_type_of(step, meta)),)
        return Layout(meta, layout.rows, dim, layout.element_wise + applied) if meta.is_floating_point() else None
    if operator in _RESHAPES:
        meta = step(layout.meta)
        if dim != layout.meta.ndim - 1 or meta.shape[-1:] != (classes,):
            return None
        return Layout(meta, layout.rows.reshape(*meta.shape[:-1], 1), meta.ndim - 1, layout.element_wise)
    if operator in _SELECTIONS:
        meta, along = step(layout.meta), (step.args[0] if step.args else 0) % layout.meta.ndim
        if along == dim:
            return dataclasses.replace(layout, meta=meta) if meta.shape == layout.meta.shape else None
        return Layout(
            meta, step(layout.rows), dim - (meta.ndim < layout.meta.ndim and along < dim), layout.element_wise
        )
    if operator in _REORDERINGS:
        marker = torch.empty([1 + (index == dim) for index in range(layout.meta.ndim)], device="meta")
        return Layout(step(layout.meta), step(layout.rows), step(marker).shape.index(2), layout.element_wise)
    return layout if operator is _aten.alias.default else None


def _type_of(step: Operation, result: Tensor) -> dict[str, Any]:
    """A chunk has its own layout, so of a copy's options only the type applies to it."""
    return {"dtype": result.dtype} if step.operator is TO_COPY else step.kwargs
