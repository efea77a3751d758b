"""Comparing a compiled graph with the operations that it was made from, on the arguments of its first call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline._internal.core.forward_wrappers import Forward
from paceline._internal.core.nested import tensors_in
from paceline._internal.optimizations.trial import margins
from paceline._internal.optimizations.trial.runs import Samples, random_signs, sample
from paceline._internal.runtime import rng


def disagreement(
    traced: Forward, compiled: Forward, arguments: Sequence[Any], device: torch.device, margin: margins.Margin
) -> str | None:
    """The arguments include the block's weights and buffers. This needs no other rank, and leaves no trace."""
    plain = _run(traced, arguments, device)
    # An overflow is the loss scaler's business, and rounding decides which values it hits.
    if not margins.is_finite(plain[1]):
        return None
    return margins.disagreement(plain, _run(compiled, arguments, device), margin)


def _run(graph: Forward, arguments: Sequence[Any], device: torch.device) -> tuple[Samples, Samples]:
    # Activation checkpointing must not count what these passes save.
    with rng.preserved(device), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        copies = [_copy(each) if isinstance(each, Tensor) else each for each in arguments]
        inputs = {f"input {place}": each for place, each in enumerate(copies) if getattr(each, "requires_grad", False)}
        edges = [torch.autograd.graph.get_gradient_edge(each) for each in inputs.values()]
        outputs = [each for each in tensors_in(graph(*copies)) if each.is_floating_point()]
        samples = {f"output {place}": sample(each) for place, each in enumerate(outputs)}
        outputs = [each for each in outputs if each.requires_grad]
        if not outputs or not inputs:
            return samples, {}
        with torch.autocast(device.type, enabled=False):
            upstream = [random_signs(each).to(each.dtype) for each in outputs]
            gradients = torch.autograd.grad(outputs, edges, upstream, allow_unused=True)
    return samples, {name: sample(each) for name, each in zip(inputs, gradients, strict=True) if each is not None}


def _copy(tensor: Tensor) -> Tensor:
    """A graph may write to its arguments, and insists on their strides and alignment."""
    leaf = tensor.detach().requires_grad_(tensor.requires_grad)
    if type(leaf) is not Tensor or leaf.layout is not torch.strided or not leaf.numel():
        return leaf
    offset = leaf.storage_offset() % 16
    span = 1 + sum((size - 1) * stride for size, stride in zip(leaf.shape, leaf.stride(), strict=True))
    memory = tensor.detach().as_strided([offset + span], [1], leaf.storage_offset() - offset).clone()
    copy = memory.as_strided(leaf.shape, leaf.stride(), offset).detach()
    return _Writable.apply(leaf, [copy]) if leaf.requires_grad else copy  # type: ignore[no-untyped-call]


class _Writable(torch.autograd.Function):
    """Autograd refuses a write to a leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, copy: list[Tensor]) -> Tensor:
        return copy[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
