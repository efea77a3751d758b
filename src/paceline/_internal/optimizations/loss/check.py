"""Comparing the chunked loss with torch's, on some positions of the first batch.

Comparing on all would build the very logits for which there may be no room.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from paceline._internal.optimizations.loss.cross_entropy import (
    Layer,
    Problem,
    chunked_cross_entropy,
    own_graph,
    rows_per_chunk,
)
from paceline._internal.optimizations.trial import margins
from paceline._internal.optimizations.trial.comparison import describe
from paceline._internal.optimizations.trial.runs import Samples, sample
from paceline._internal.runtime.devices import wait_for_stream


@dataclass
class Check:
    fault: str | None
    difference: float = 0.0
    speedup: float = 1.0


def check_on_sample(problem: Problem, layer: Layer) -> Check:
    count = min(rows_per_chunk(len(problem.rows), layer.weight), len(problem.rows))
    chosen = torch.linspace(0, len(problem.rows) - 1, count, device=problem.rows.device).long()
    # At least one position must count, or there would be nothing to compare.
    chosen[0] = (problem.labels != problem.ignore_index).int().argmax()
    chosen = chosen.unique()
    part = dataclasses.replace(problem, rows=problem.rows[chosen], labels=problem.labels[chosen])
    owner = SimpleNamespace(has_gradients=True, is_watched=False)

    def chunked(size: int) -> Callable[[Layer], Tensor]:
        return lambda leaves: chunked_cross_entropy(part, size, owner, None, leaves)

    plain, _ = _run(lambda leaves: part.plain_loss(part.logits(leaves, part.rows)), layer)
    try:
        ours, _ = _run(chunked(max(count // 3, 1)), layer)
        _, our_seconds = _run(chunked(count), layer)
    except Exception as error:  # The plain path can go on.
        return Check(f"it failed with {describe(error)}")
    _, plain_seconds = _run(lambda leaves: part.plain_loss(part.logits(leaves, part.rows)), layer)
    fault = margins.disagreement(plain, ours, margins.margin_for({layer.weight.dtype}))
    return Check(fault, margins.distance(plain[1], ours[1]), plain_seconds / our_seconds)


def _run(loss_of: Callable[[Layer], Tensor], layer: Layer) -> tuple[tuple[Samples, Samples], float]:
    leaves = Layer(*(None if each is None else each.detach().requires_grad_(each.requires_grad) for each in layer))
    trainable = {name: each for name, each in leaves._asdict().items() if each is not None and each.requires_grad}
    device = layer.weight.device
    with own_graph(device):
        wait_for_stream(device)
        start = time.perf_counter()
        loss = loss_of(leaves)
        gradients = torch.autograd.grad(loss.sum(), list(trainable.values()))
        wait_for_stream(device)
        seconds = time.perf_counter() - start
    names = (f"the output layer's {name}" for name in trainable)
    return ({"loss": sample(loss)}, dict(zip(names, map(sample, gradients), strict=True))), seconds
