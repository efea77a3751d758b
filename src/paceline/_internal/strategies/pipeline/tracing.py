"""Learning the shapes that pass between stages, which torch's schedules must know beforehand.

For a new kind of call, the stages run one micro-batch in turn, on zeros. Most blocks return tensors of the shapes that
they were given. Then the shapes for another batch follow from the layers before the first block alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import nn

from paceline._internal.core.errors import PacelineError, UnsupportedError, UsageError
from paceline._internal.core.torch_private.fsdp import gathered_weights
from paceline._internal.runtime import rng
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.pipeline.local_part import LocalPart
from paceline._internal.strategies.pipeline.microbatches import Batch
from paceline._internal.strategies.pipeline.outputs import TensorSpec, leaves_of, loss_in
from paceline._internal.strategies.pipeline.remote_tensor import RemoteTensor, has_values
from paceline._internal.strategies.pipeline.stage_call import StageCall, StageRunner

T = TypeVar("T")


@dataclass
class Trace:
    """Of one shape of micro-batch. It is the same on all ranks of a pipeline.

    Attributes:
        results: The outline of each block's result.
        received: For each stage, what it receives, by the places among its first block's flattened arguments.
        draws: The model draws random numbers.
        looks_like_a_sum: The loss seems to add up over samples, and not to be a mean.
    """

    results: dict[int, Any] = field(default_factory=dict)
    received: list[dict[int, TensorSpec]] = field(default_factory=list)
    draws: bool = False
    has_loss: bool = False
    looks_like_a_sum: bool = False

    def keeps_shapes(self, blocks: int) -> bool:
        specs = leaves_of([self.results[index] for index in range(blocks)], TensorSpec)
        return all(each.like is not None or not each.shape for each in specs)


class Tracer:
    """All ranks of a pipeline call its methods together, and an error on one is raised on all."""

    def __init__(self, part: LocalPart, runner: StageRunner, group: Group) -> None:
        self._part, self._runner, self._group = part, runner, group

    def trace(self, batch: Batch, autocast: dict[str, Any] | None) -> Trace:
        trace, offered = Trace(), list[Any]()
        with self._leaving_no_mark():
            for stage in range(self._part.partition.stages):
                trace, offered = self._on(stage, lambda: self._run(stage, batch, autocast, trace, offered))  # noqa: B023
        return trace

    def trace_like(self, known: Trace, batch: Batch, autocast: dict[str, Any] | None) -> Trace:
        """`known` is of the same kind of call, with other sizes."""
        starts = self._part.partition.starts
        if not known.keeps_shapes(starts[-1]):
            return self.trace(batch, autocast)

        def find_shapes() -> list[dict[int, TensorSpec]]:
            call = StageCall(batch, range(starts[-1], starts[-1]), known.results)
            self._runner.run(call, autocast)
            return [
                {at: replace(spec, shape=tuple(call.arguments[start][at].shape)) for at, spec in specs.items()}
                for start, specs in zip(starts, known.received, strict=True)
            ]

        with self._leaving_no_mark(), torch.no_grad():
            return replace(known, received=self._on(0, find_shapes))

    def _on(self, stage: int, work: Callable[[], T]) -> T:
        source, result = stage % self._group.size, None
        if source == self._group.rank:
            try:
                result = work()
            except Exception as error:
                cause = f"Stage {stage} of the pipeline failed with {type(error).__name__}: {error}"
                self._group.broadcast_object(error if isinstance(error, PacelineError) else UsageError(cause), source)
                raise
        shared: Any = self._group.broadcast_object(result, source)
        if isinstance(shared, Exception):
            raise shared
        return shared  # type: ignore[no-any-return]

    def _run(
        self, stage: int, batch: Batch, autocast: Any, trace: Trace, offered: list[Any]
    ) -> tuple[Trace, list[Any]]:
        """`offered` describes the arguments of the stage's first block, as the stage before had them."""
        part, received = self._part, dict[int, TensorSpec]()
        own = part.partition.blocks_of(stage)
        if name := next((name for name, each in part.modules.named_parameters() if each.is_meta), None):
            raise UsageError(f"{name} is on the meta device. Load a checkpoint first, with resume or load_state.")

        def receive(leaves: list[Any]) -> dict[int, torch.Tensor]:
            for at, leaf in enumerate(leaves):
                if isinstance(leaf, RemoteTensor):
                    if len(leaves) != len(offered) or offered[at] is None or not leaf.is_floating_point():
                        raise leaf.refusal(f"An argument of {part.partition.blocks[own.start]}")
                    received[at] = offered[at]
            return {at: torch.zeros(s.shape, dtype=s.dtype, device=part.device) for at, s in received.items()}

        call, before = StageCall(batch, own, trace.results, receive, learns=True), rng.capture(part.device)
        self._runner.run(call, autocast)
        self._refuse_kept_losses(own)
        trace.received.append(received)
        trace.draws |= bool(rng.differing(before, rng.capture(part.device)))
        passed, loss = call.arguments.get(own.stop, []), loss_in(call.output)
        self._refuse_loose_weights([*passed, loss])
        if loss is not None and call.terms is not None:
            trace.has_loss, trace.looks_like_a_sum = True, call.terms.looks_like_a_sum(loss)
        return trace, [TensorSpec(tuple(each.shape), each.dtype) if has_values(each) else None for each in passed]

    @contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        buffers = [(each, each.clone()) for each in self._part.model.buffers()]
        try:
            with rng.preserved(self._part.device):
                yield
        finally:
            for buffer, value in buffers:
                if buffer.is_contiguous() and buffer.shape == value.shape:
                    buffer.detach().copy_(value)
            torch.clear_autocast_cache()  # It may hold copies of weights that were made without gradients.

    def _refuse_kept_losses(self, own: range) -> None:
        """A block may leave a loss in an attribute, where the last stage would not find it."""
        blocks = self._part.partition.blocks
        for block in (blocks[index] for index in own if own.stop < len(blocks)):
            for path, module in self._part.model.get_submodule(block).named_modules(prefix=block):
                for name, value in vars(module).items():
                    is_result = isinstance(value, torch.Tensor) and value.grad_fn is not None
                    if is_result and (value.ndim == 0 or "loss" in name or "logits" in name):
                        raise UnsupportedError(
                            f"{path} keeps {name} for a later loss, and a pipeline cannot bring it to the last stage. "
                            "Add it to an argument that passes from block to block, detach it if it is only for "
                            "logging, or train without pp_size."
                        )

    def _refuse_loose_weights(self, results: list[Any]) -> None:
        own = {*self._part.modules.parameters(), *gathered_weights([self._part.modules])}
        waiting = [each.grad_fn for each in results if has_values(each)]
        seen = {None}
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [following for following, _ in node.next_functions]
                if isinstance(weight := getattr(node, "variable", None), nn.Parameter) and weight not in own:
                    raise UnsupportedError(
                        f"The loss depends on a parameter of shape {tuple(weight.shape)} that was not in the model at "
                        "prepare(), so a pipeline cannot train it. Make it a part of the model before that."
                    )
