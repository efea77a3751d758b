"""torch's pipeline schedules, through the part of their interface that all supported versions share.

They want one fixed shape between two stages. So whatever passes travels as one flat tensor, with room for the largest
micro-batch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B

from paceline._internal.core.errors import PacelineError
from paceline._internal.core.torch_private.pipelining import PipelineStage
from paceline._internal.runtime.distributed.group import Group
from paceline._internal.strategies.pipeline.outputs import TensorSpec

# Takes the stage, the micro-batch's number and what has arrived. The last stage returns the loss, with the shape (1,).
RunStage = Callable[[int, int, torch.Tensor], torch.Tensor]


class Link(NamedTuple):
    """The flat tensor that a stage receives."""

    size: int = 1
    dtype: torch.dtype = torch.float32

    @classmethod
    def for_all(cls, cargoes: Sequence[Mapping[int, TensorSpec]]) -> Link:
        size = max(sum(math.prod(spec.shape) for spec in each.values()) for each in cargoes)
        dtypes = {spec.dtype for each in cargoes for spec in each.values()}
        return cls(size, functools.reduce(torch.promote_types, dtypes)) if size else cls()

    def pack(self, tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        parts = [each.reshape(-1).to(self.dtype) for each in tensors]
        if spare := self.size - sum(map(len, parts)):
            parts.append(torch.zeros(spare, dtype=self.dtype, device=device))
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    def unpack(self, flat: torch.Tensor, specs: Mapping[int, TensorSpec]) -> dict[int, torch.Tensor]:
        """Copies, since a block may change its argument in place."""
        sizes = [math.prod(spec.shape) for spec in specs.values()]
        parts = [flat] if sizes == [self.size] else flat.split([*sizes, self.size - sum(sizes)])
        return {
            at: part.view(s.shape).to(s.dtype, copy=True) for (at, s), part in zip(specs.items(), parts, strict=False)
        }


class Shape(NamedTuple):
    """All that a schedule is built for."""

    links: tuple[Link, ...]
    microbatches: int
    trains: bool


class _Stage(nn.Module):
    """It shows torch no weights, so that torch leaves the scaling and the reduction of their gradients alone."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, self.calls = index, 0
        self.run: RunStage | None = None

    def forward(self, received: torch.Tensor) -> torch.Tensor:
        assert self.run is not None
        self.calls += 1
        return self.run(self.index, self.calls - 1, received)


class Schedule:
    """All ranks of `group` build it, and step it, together."""

    def __init__(self, shape: Shape, group: Group) -> None:
        self.shape, self._group = shape, group
        count = len(shape.links)
        examples = [
            torch.empty(link.size, dtype=link.dtype, device="meta", requires_grad=shape.trains and index > 0)
            for index, link in enumerate([*shape.links, Link()])
        ]
        own = range(group.rank, count, group.size)
        self._modules = list(map(_Stage, own))
        stages: Any = [
            PipelineStage(each, at, count, group.device, examples[at], examples[at + 1], group=group.device_group)
            for at, each in zip(own, self._modules, strict=True)
        ]
        kind, given = (Schedule1F1B, stages[0]) if len(stages) == 1 else (ScheduleInterleaved1F1B, stages)
        loss = (lambda output, _: output.sum()) if shape.trains else None
        self._schedule = kind(given, shape.microbatches, loss, scale_grads=False)

    def step(self, run: RunStage) -> None:
        filler = torch.zeros(self.shape.microbatches, dtype=torch.float32, device=self._group.device)
        for module in self._modules:
            module.run, module.calls = run, 0
        try:
            self._schedule.step(*[filler] * (self._group.rank == 0), target=filler if self.shape.trains else None)
        except RuntimeError as error:
            # torch wraps whatever a stage raises, and scripts look for some, such as running out of memory.
            if isinstance(error.__cause__, (PacelineError, torch.OutOfMemoryError)):
                raise error.__cause__ from None
            raise
        finally:
            for module in self._modules:
                module.run = None


def scheduled_count(microbatches: int, stages: int, ranks: int) -> int:
    """The least number of micro-batches, from this one up, that the schedule takes."""
    return max(microbatches, ranks) if stages == ranks else ranks * math.ceil(microbatches / ranks)
