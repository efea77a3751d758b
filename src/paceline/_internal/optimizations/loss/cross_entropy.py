"""A linear layer and cross-entropy together, on a few rows at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline._internal.core.torch_private.autograd import retains_graph
from paceline._internal.optimizations.loss.deferred import Operation

_LEAST_CHUNK_ELEMENTS = 1 << 24


class Layer(NamedTuple):
    """The inputs of a linear layer, or their gradients."""

    hidden: Any
    weight: Any
    bias: Any


_NONE = Layer(False, False, False)


@dataclass(frozen=True)
class Problem:
    """A call of `cross_entropy` on the layer's result.

    Attributes:
        rows: For each label, the row of `hidden` that it belongs to.
        element_wise: What is done to the layer's result before the loss.
        dtype: The type in which torch would compute the loss.
    """

    rows: Tensor
    labels: Tensor
    element_wise: tuple[Operation, ...]
    ignore_index: int
    reduction: str
    smoothing: float
    dtype: torch.dtype

    def logits(self, layer: Layer, rows: Tensor) -> Tensor:
        return self.finish(functional.linear(layer.hidden[rows], layer.weight, layer.bias))

    def finish(self, product: Tensor) -> Tensor:
        for operation in self.element_wise:
            product = operation(product)
        return product

    def plain_loss(self, logits: Tensor) -> Tensor:
        options: dict[str, Any] = {"reduction": self.reduction, "label_smoothing": self.smoothing}
        return functional.cross_entropy(logits.to(self.dtype), self.labels, ignore_index=self.ignore_index, **options)


def rows_per_chunk(rows: int, weight: Tensor) -> int:
    """Each chunk goes over the whole weight and its gradient, so it should not be much smaller than they are."""
    classes, width = weight.shape
    return min(max(width // 2, _LEAST_CHUNK_ELEMENTS // classes, 1), max(-(-rows // 4), 16))


@contextlib.contextmanager
def own_graph(device: torch.device) -> Iterator[None]:
    """Autograd for a result that is used up at once, unseen by activation checkpointing and by autocast."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with hooks, torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The gradients go straight to the layer's inputs. `logits` is an input so that its hooks still run.

    `owner` is anything with `is_watched` and `to_logits`, which lays a gradient out as `logits` is.
    """

    @staticmethod
    def forward(ctx: Any, problem: Problem, chunk: int, owner: Any, logits: Any, *tensors: Any) -> Tensor:
        layer, needs = Layer(*tensors), Layer(*ctx.needs_input_grad[4:])
        # On an accelerator this waits for the device, to learn how many rows count.
        ctx.counted = (problem.labels != problem.ignore_index).nonzero().squeeze(1)
        ctx.problem, ctx.chunk, ctx.owner = problem, chunk, owner
        ctx.save_for_backward(*layer)
        # The gradients are a multiple of these. But each row may get its own factor, and fp16 needs the loss scale.
        is_early = owner.has_gradients and problem.reduction != "none" and layer.weight.dtype != torch.float16
        losses, gradients = _go_through(problem, layer, ctx.counted, chunk, needs if is_early else _NONE, None)
        ctx.gradients = gradients if is_early else None
        if problem.reduction == "none":
            return losses.new_zeros(len(problem.labels)).index_copy_(0, ctx.counted, losses).to(problem.dtype)
        return (losses.mean() if problem.reduction == "mean" else losses.sum()).to(problem.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        problem, layer, needs = ctx.problem, Layer(*ctx.saved_tensors), Layer(*ctx.needs_input_grad[4:])
        gradients, ctx.gradients = ctx.gradients, None
        # It holds the copy of the weight, which a script that keeps its loss would carry through the next step.
        owner, ctx.owner = ctx.owner, ctx.owner if retains_graph() else None
        if owner.is_watched or torch.is_grad_enabled():
            return None, None, None, owner.to_logits(_gradient_of_logits(problem, layer, upstream)), *[None] * 3
        factor = upstream.to(_accumulation_type(layer))
        factor = factor / max(len(ctx.counted), 1) if problem.reduction == "mean" else factor
        if gradients is None:
            factors = factor.expand(len(problem.labels))[ctx.counted]
            _, gradients = _go_through(problem, layer, ctx.counted, ctx.chunk, needs, factors)
        else:
            gradients = [None if each is None else each.mul_(factor) for each in gradients]
        return None, None, None, None, *gradients


def chunked_cross_entropy(problem: Problem, chunk: int, owner: Any, logits: Tensor | None, layer: Layer) -> Tensor:
    loss: Tensor = _ChunkedCrossEntropy.apply(problem, chunk, owner, logits, *layer)  # type: ignore[no-untyped-call]
    return loss


def _accumulation_type(layer: Layer) -> torch.dtype:
    return torch.promote_types(layer.weight.dtype, torch.float32)


def _gradient_of_logits(problem: Problem, layer: Layer, upstream: Tensor) -> Tensor:
    """The plain way, for a script that looks at this gradient, or differentiates it again."""
    is_second_order = torch.is_grad_enabled()
    with own_graph(upstream.device):
        logits = problem.logits(layer, problem.rows)
        return torch.autograd.grad(problem.plain_loss(logits), logits, upstream, create_graph=is_second_order)[0]


def _go_through(
    problem: Problem, layer: Layer, counted: Tensor, chunk: int, needs: Layer, factors: Tensor | None
) -> tuple[Tensor, Layer]:
    """The loss of each counted row, and the gradients of their sum, weighted by `factors`, that `needs` asks for."""
    dtype, device = _accumulation_type(layer), layer.weight.device
    layer = Layer(*(None if each is None else each.detach() for each in layer))
    pairs = zip(layer, needs, strict=True)
    sums = Layer(*(torch.zeros_like(each, dtype=dtype) if needed else None for each, needed in pairs))
    losses = torch.empty(len(counted), dtype=dtype, device=device)
    # Chunks of equal size, since a short last one costs a whole pass over the weight.
    chunk = -(-len(counted) // -(-len(counted) // chunk)) if len(counted) else chunk
    with own_graph(device):
        for start in range(0, len(counted), chunk):
            part = slice(start, start + chunk)
            rows, labels = problem.rows[counted[part]], problem.labels[counted[part], None]
            hidden = layer.hidden[rows]
            product = functional.linear(hidden, layer.weight, layer.bias).requires_grad_(any(needs))
            logits = problem.finish(product)
            log_probabilities = _log_softmax(logits.detach(), dtype, may_overwrite=logits is product)
            losses[part] = -log_probabilities.gather(1, labels).squeeze(1)
            if problem.smoothing:
                losses[part] = losses[part].lerp(-log_probabilities.mean(1), problem.smoothing)
            if any(needs):
                gradient = _gradient_in_place(log_probabilities, labels, problem.smoothing)
                gradient = gradient if factors is None else gradient.mul_(factors[part, None])
                gradient = gradient.to(logits.dtype)
                gradient = gradient if logits is product else torch.autograd.grad(logits, product, gradient)[0]
                _accumulate(sums, gradient, hidden, layer.weight, rows)
                del gradient
            del product, logits, log_probabilities  # Before the next chunk's are made.
    return losses, sums


def _log_softmax(logits: Tensor, dtype: torch.dtype, may_overwrite: bool) -> Tensor:
    if may_overwrite and logits.dtype == dtype:
        return torch.log_softmax(logits, 1, out=logits)
    return logits.log_softmax(1, dtype=dtype)


def _gradient_in_place(log_probabilities: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    gradient = log_probabilities.exp_()
    if smoothing:
        gradient.sub_(smoothing / gradient.shape[1])
    return gradient.scatter_(1, labels, gradient.gather(1, labels) - (1 - smoothing))


def _accumulate(sums: Layer, gradient: Tensor, hidden: Tensor, weight: Tensor, rows: Tensor) -> None:
    if sums.hidden is not None:
        sums.hidden[rows] = (gradient @ weight).to(sums.hidden.dtype)  # No row is there twice.
    if sums.weight is not None and sums.weight.dtype == gradient.dtype:
        sums.weight.addmm_(gradient.T, hidden)
    elif sums.weight is not None:
        sums.weight.add_(gradient.T @ hidden)
    if sums.bias is not None:
        sums.bias.add_(gradient.sum(0, dtype=sums.bias.dtype))
