"""What a pipeline returns: finding the loss in a model's output, and refusing what no rank has."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.core.nested import children, is_container, rebuild

_PLAIN_VALUES = (bool, int, float, str, type(None))
WHILE_TRAINING = (
    "A pipeline computes the gradients together with the loss, so while it trains it returns nothing else. Compute "
    "the whole loss in the model, or in a loss_fn for prepare_model. To only read the outputs, call the model under "
    "torch.no_grad(), or set return_outputs=True in pp_handler."
)
NOT_PER_SAMPLE = (
    "This output of the model has no batch dimension, so a pipeline cannot put it together from its micro-batches. "
    "Return a value for each sample, and reduce it afterwards."
)
NO_GRADIENT = (
    "Under a pipeline, gradients flow only from the loss that the model returns, and this backward pass reached "
    "another output. Compute the whole loss in the model, or in a loss_fn for prepare_model, and pass the labels."
)


@dataclass(frozen=True)
class TensorSpec:
    """Takes a tensor's place in a message.

    Attributes:
        like: For a block's output, the number of the argument whose shape it has.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    like: int | None = None


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """Also looks inside dataclasses and namespaces, in which models return their results."""
    if is_container(data):
        return rebuild(data, [map_leaves(function, each) for each in children(data)])
    if isinstance(data, SimpleNamespace) or (
        dataclasses.is_dataclass(data) and not isinstance(data, (type, TensorSpec))
    ):
        result = copy.copy(data)
        for name in vars(data) if hasattr(data, "__dict__") else data.__slots__:  # type: ignore[union-attr]
            object.__setattr__(result, name, map_leaves(function, getattr(data, name)))
        return result
    return function(data)


def leaves_of(data: Any, kind: type) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.extend([leaf] if isinstance(leaf, kind) else [])
        return leaf

    map_leaves(note, data)
    return found


def outline(data: Any, inputs: Sequence[Any] = ()) -> Any:
    """The structure, to send to other ranks. Objects such as a key-value cache are left out."""

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf if isinstance(leaf, _PLAIN_VALUES) else None
        alike = (at for at, each in enumerate(inputs) if isinstance(each, torch.Tensor) and each.shape == leaf.shape)
        return TensorSpec(tuple(leaf.shape), leaf.dtype, next(alike, None))

    return map_leaves(describe, data)


def filled(structure: Any, make: Callable[[TensorSpec], Any]) -> Any:
    return map_leaves(lambda leaf: make(leaf) if isinstance(leaf, TensorSpec) else leaf, structure)


def loss_in(output: Any) -> torch.Tensor | None:
    """The entry called `loss`, or the first scalar of a tuple, or the output itself."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    choices = [named] if named is not None else output if isinstance(output, (tuple, list)) else [output]
    scalars = (each for each in choices if isinstance(each, torch.Tensor) and each.ndim == 0)
    return next((each for each in scalars if each.is_floating_point()), None)


class WithheldTensor(torch.Tensor):
    """An output that no rank has. Any use of it raises, with the reason."""

    reason: str

    @classmethod
    def of(cls, reason: str) -> WithheldTensor:
        withheld = torch.empty(0, device="cpu").as_subclass(cls)
        vars(withheld)["reason"] = reason
        return withheld

    def __repr__(self) -> str:  # type: ignore[override]
        return "<an output that the pipeline does not return>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return torch.float32  # Mixed precision asks each output for it.
        raise UnsupportedError(leaves_of((args, kwargs), cls)[0].reason)


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, value: torch.Tensor, callback: Callable[[torch.Tensor], None]) -> Any:
        ctx.callback = callback
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ctx.callback(gradient)
        return None, None, None


def on_backward(value: torch.Tensor, callback: Callable[[torch.Tensor], None]) -> torch.Tensor:
    """A tensor of this value, whose gradient goes to `callback`."""
    anchor = torch.empty(0, device=value.device, requires_grad=True)
    result: torch.Tensor = _OnBackward.apply(anchor, value, callback)  # type: ignore[no-untyped-call]
    return result


def refusing_gradients(value: torch.Tensor) -> torch.Tensor:
    def refuse(_: torch.Tensor) -> None:
        raise UnsupportedError(NO_GRADIENT)

    return on_backward(value, refuse) if value.is_floating_point() else value
