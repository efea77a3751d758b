"""The forward pass of an output layer that returns lazy logits, and the cross-entropy that takes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from paceline._internal.core.forward_wrappers import Forward
from paceline._internal.core.torch_private.autograd import copy_on_write, is_traced_or_transformed
from paceline._internal.optimizations.base import OptimizationWrapper
from paceline._internal.optimizations.loss.check import Check, check_on_sample
from paceline._internal.optimizations.loss.cross_entropy import Layer, Problem, chunked_cross_entropy, rows_per_chunk
from paceline._internal.optimizations.loss.lazy_logits import LazyLogits, Source, has_plain_history, lazy_linear

_PLAIN_TENSORS = (Tensor, nn.Parameter)


@dataclass
class Usage:
    """What has become of a model's lazy logits.

    Attributes:
        is_on_trial: Every call is lazy, and the first loss is checked.
        owns_weight: No engine gathers and frees the layer's weight, so a copy of it may share its memory.
        logits_bytes: The size in fp32 of the largest logits that a chunked loss has stood for.
    """

    is_on_trial: bool
    owns_weight: bool = True
    check: Check | None = None
    layers: int = 0
    losses: int = 0
    builds: int = 0
    logits_bytes: int = 0

    def note_build(self) -> None:
        self.builds += 1

    def cross_entropy(
        self,
        logits: LazyLogits,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """torch's function. For `None` torch does the work itself, which includes raising its errors."""
        source, plan = logits.source, logits.plan
        positions = plan.rows.squeeze(plan.class_dim)
        is_usual = (
            all(each is None for each in (weight, size_average, reduce))
            and type(target) is Tensor
            and (target.dtype, target.shape, target.device) == (torch.int64, positions.shape, logits.device)
            and plan.class_dim == 1
            and reduction in ("mean", "sum", "none")
            and 0 <= label_smoothing <= 1
        )
        has_gradients = logits.requires_grad and torch.is_grad_enabled()
        if not is_usual or torch.is_inference_mode_enabled() or (has_gradients and not has_plain_history(logits)):
            return None
        is_raised = torch.is_autocast_enabled(logits.device.type) and logits.dtype != torch.float64
        rows = positions.reshape(-1).to(logits.device, non_blocking=True)
        options = ignore_index, reduction, label_smoothing, torch.float32 if is_raised else logits.dtype
        problem = Problem(rows, target.flatten(), plan.element_wise, *options)
        layer = Layer(source.hidden, source.weight, source.bias)
        if not has_gradients:
            layer = Layer(*(None if each is None else each.detach() for each in layer))
        elif self.is_on_trial and self.check is None:
            self.check = check_on_sample(problem, layer)
        if self.check is not None and self.check.fault:
            return None
        self.losses += has_gradients
        self.logits_bytes = max(self.logits_bytes, logits.numel() * 4 * has_gradients)
        owner = _Owner(source, has_gradients, positions.shape)
        chunk = rows_per_chunk(len(rows), source.weight)
        loss = chunked_cross_entropy(problem, chunk, owner, logits, layer)
        return loss.view(target.shape) if reduction == "none" else loss


@dataclass(frozen=True)
class _Owner:
    source: Source
    has_gradients: bool
    positions: torch.Size

    @property
    def is_watched(self) -> bool:
        return self.source.gradient_is_needed()

    def to_logits(self, gradient: Tensor) -> Tensor:
        return gradient.view(*self.positions, -1).movedim(-1, 1)


class LazyForward(OptimizationWrapper):
    def __init__(self, function: Forward, layer: nn.Linear, usage: Usage) -> None:
        super().__init__(function)
        self._layer, self._usage = layer, usage

    def __call__(self, input: Tensor) -> Any:
        if torch.compiler.is_compiling() or not self._may_wait(input):
            return self.__wrapped__(input)
        layer, usage = self._layer, self._usage
        usage.layers += torch.is_grad_enabled()
        dtype = _compute_type(layer.weight)
        hidden = input.reshape(-1, input.shape[-1]).to(dtype, copy=True)
        may_share = usage.owns_weight and dtype == layer.weight.dtype and torch.is_grad_enabled()
        shared = copy_on_write(layer.weight) if may_share else None
        weight = layer.weight.to(dtype, copy=True) if shared is None else shared
        bias = None if layer.bias is None else layer.bias.to(dtype, copy=True)
        source = Source(hidden, weight, bias, usage.cross_entropy, usage.note_build, shares_weight=shared is not None)
        return lazy_linear(source, input.shape[:-1])

    def _may_wait(self, hidden: Tensor) -> bool:
        weight = self._layer.weight
        if type(hidden) is not Tensor or type(weight) not in _PLAIN_TENSORS or hidden.is_nested or hidden.ndim < 2:
            return False
        is_traced = is_traced_or_transformed() or torch.is_inference_mode_enabled()
        fits = weight.shape[1:] == hidden.shape[-1:] and weight.device == hidden.device
        if is_traced or not fits or not hidden.numel() or _compute_type(hidden) != _compute_type(weight):
            return False
        is_on_trial = self._usage.is_on_trial and torch.is_grad_enabled()
        return is_on_trial or hidden.numel() // hidden.shape[-1] >= least_rows(self._layer)


def least_rows(layer: nn.Linear) -> int:
    """With fewer positions, as in generation, the copy of the weight would take about as much as the logits do."""
    return max(layer.in_features // 2, 16)


def _compute_type(tensor: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(tensor.device.type) if is_cast and tensor.is_floating_point() else tensor.dtype
