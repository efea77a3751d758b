"""One batch's way through this rank's stages, and the result that all ranks get from the last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline._internal.core.errors import UnsupportedError
from paceline._internal.runtime import rng
from paceline._internal.strategies.pipeline.local_part import LocalPart
from paceline._internal.strategies.pipeline.loss_terms import NOT_A_MEAN, Addends, Mean, require_proportional
from paceline._internal.strategies.pipeline.microbatches import Batch
from paceline._internal.strategies.pipeline.outputs import leaves_of, loss_in, outline
from paceline._internal.strategies.pipeline.remote_tensor import has_values
from paceline._internal.strategies.pipeline.schedule import Link, Shape
from paceline._internal.strategies.pipeline.stage_call import StageCall, StageRunner
from paceline._internal.strategies.pipeline.tracing import Trace


@dataclass
class Result:
    """Of one micro-batch, on the last stage.

    Attributes:
        structure: The outline of the model's output.
        tensors: Those in it, if they are wanted.
        loss_at: The loss's place among them.
        counts: What each term of the loss is a mean over. Without any, it is no linear function of means.
        is_guess: No mean was seen, so the count is that of the labels or samples.
        ends_with_a_sum: If it is a mean all the same, its count went in earlier.
        addends: As `LossTerms` has them.
        hidden: The first tensor of the last block's result, if it is wanted.
    """

    structure: Any
    tensors: list[torch.Tensor]
    loss_at: int | None = None
    loss: Any = None
    counts: list[torch.Tensor] = field(default_factory=list)
    is_guess: bool = False
    ends_with_a_sum: bool = False
    addends: list[Addends] = field(default_factory=list)
    hidden: torch.Tensor | None = None


@dataclass
class BatchRun:
    """Gives the schedule its stages.

    Attributes:
        runs_fillers: The schedule may have more micro-batches than the batch. Those compute too, with a weight of zero,
            if other ranks count on this one's collectives.
        is_sum: The micro-batches' losses add up. Otherwise they are means.
        counts_terms: The model takes a mean for each sample, and those count equally.
        loss_scale: fp16's, if any.
        divisor: Stands in for the batch's total count, which is known only at the end. Default: a rough guess.
    """

    part: LocalPart
    runner: StageRunner
    batches: Sequence[Batch]
    traces: Sequence[Trace]
    shape: Shape
    autocast: dict[str, Any] | None
    runs_fillers: bool
    keeps_outputs: bool
    is_sum: bool = False
    counts_terms: bool = False
    keeps_hidden: bool = False
    seed: int | None = None
    loss_scale: torch.Tensor | float = 1.0
    divisor: Any = None
    results: list[Result] = field(default_factory=list)

    def run_stage(self, stage: int, number: int, received: torch.Tensor) -> torch.Tensor:
        links, is_filler = (*self.shape.links, Link()), number >= len(self.batches)
        passed: list[torch.Tensor] = []
        if not is_filler or self.runs_fillers:
            passed = self._compute(stage, min(number, len(self.batches) - 1), received, is_filler)
        flat = links[stage + 1].pack(passed, self.part.device)
        if self.shape.trains and not (passed and flat.requires_grad and self.traces[0].received[stage]):
            # The schedule sends a gradient back, whether or not anything here has one.
            flat = (flat if flat.requires_grad else flat.detach().requires_grad_()) + received[:0].sum().to(flat.dtype)
        return flat

    def _compute(self, stage: int, number: int, received: torch.Tensor, is_filler: bool) -> list[torch.Tensor]:
        trace, own = self.traces[number], self.part.partition.blocks_of(stage)
        arrived = self.shape.links[stage].unpack(received, trace.received[stage])
        seed = None if self.seed is None else rng.derive_seed(self.seed, number)
        call = StageCall(self.batches[number], own, trace.results, lambda _: arrived, seed)
        self.runner.run(call, self.autocast)
        if stage + 1 == len(self.shape.links):
            return self._finish(call, is_filler)
        passed = [call.arguments[own.stop][at] for at in trace.received[stage + 1]]
        for tensor, spec in zip(passed, trace.received[stage + 1].values(), strict=True):
            if not has_values(tensor) or tensor.shape != spec.shape:
                raise UnsupportedError(
                    f"{self.part.partition.blocks[own.stop]} was to get a tensor of shape {spec.shape}, but gets "
                    f"{tuple(tensor.shape)}. Between a pipeline's stages, shapes must follow from the shapes of the "
                    "inputs, and not from their values. Choose other split_points in pp_handler."
                )
        return passed

    def _finish(self, call: StageCall, is_filler: bool) -> list[torch.Tensor]:
        """Returns what the backward pass begins with."""
        loss, tensors = loss_in(call.output), leaves_of(call.output, torch.Tensor)
        if is_filler:
            return [] if loss is None else [loss * 0]
        result = Result(outline(call.output), [each.detach() for each in tensors if self.keeps_outputs])
        self.results.append(result)
        if self.keeps_hidden:
            result.hidden = next(filter(torch.is_floating_point, leaves_of(call.last_result, torch.Tensor)), None)
        if loss is None or call.terms is None:
            return []
        result.loss_at = next(at for at, each in enumerate(tensors) if each is loss)
        means = [Mean(1, 1 / len(self.batches))] if self.is_sum else call.terms.means_in(loss)
        result.is_guess, result.addends = bool(means and means[0].is_guess), call.terms.addends_in(loss)
        result.ends_with_a_sum = call.terms.ends_with_a_sum(loss)
        if self.counts_terms and means and not self.is_sum:
            means = [Mean(len(means), len(means))]
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        result.loss = loss.detach()
        result.counts = [_on_device(each.count, loss) for each in means or ()]
        first = (means or [Mean(1, 1)])[0]
        self.divisor = _on_device(first.usual * len(self.batches) if self.divisor is None else self.divisor, loss)
        weight = _on_device(first.count, loss) / self.divisor
        return [loss * (weight * self.loss_scale)] if self.shape.trains else []

    def counts(self) -> torch.Tensor:
        """For each micro-batch. One that has a loss of zero where others have a mean had nothing to average."""
        results = self.results
        counts = [each.counts[0] if each.counts else torch.ones_like(each.loss) for each in results]
        if not all(each.is_guess for each in results):
            counts = [n * (each.loss != 0) if each.is_guess else n for n, each in zip(counts, results, strict=True)]
        return torch.stack(counts)

    def loss_and_factor(self) -> torch.Tensor:
        """On the last stage: the batch's loss, and what turns the stages' gradients into that loss's."""
        results = self.results
        losses = torch.stack([each.loss for each in results])
        if len(results) > 1 and not all(each.counts for each in results):
            raise UnsupportedError(NOT_A_MEAN)
        require_proportional([each.counts for each in results])
        counts = self.counts()
        total = torch.ones_like(losses[0]) if self.is_sum else counts.sum()
        # A mean over nothing is NaN. If the whole batch is empty, its loss is what the model says for that.
        loss = torch.where(total > 0, torch.where(counts > 0, losses * (counts / total), 0).sum(), losses[0])
        return torch.stack([loss, torch.where(total > 0, self.divisor / total, 0)])


def _on_device(number: Any, like: torch.Tensor) -> torch.Tensor:
    return number.detach().to(like) if isinstance(number, torch.Tensor) else like.new_full((), number)
