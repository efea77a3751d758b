"""What is known about a batch besides its content."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class StepPosition(NamedTuple):
    """A batch's place in an optimizer step, under `global_batch_size`.

    Attributes:
        first: The position of the step's first batch.
        samples: How many samples the step has, over all ranks.
        round: How many batches this rank has had before in this step.
        rounds: How many batches each rank gets in this step.
    """

    first: int
    samples: int
    round: int
    rounds: int

    @property
    def is_ending(self) -> bool:
        return self.round == self.rounds - 1


class Snapshot(NamedTuple):
    """torchdata's state of a loader that has given `position` batches."""

    position: int
    state: dict[str, Any]


@dataclass(slots=True)
class BatchInfo:
    """Goes with each batch. A round is one batch for every rank; positions count the unprepared loader's batches.

    Attributes:
        size: How many samples the batch has.
        real: How many of them, from the front, are not repeats.
        position: The batch's own position.
        after: The position that follows the round.
        round_real: How many real samples the round has.
        is_padding: The batch only keeps this rank in step with the others, and must count for nothing.
        round_has_padding: Some rank has a padding batch in this round.
        padding_on_demand: The round's padding batches are handed out only if the loop communicates.
    """

    size: int
    real: int
    position: int
    after: int
    round_real: int
    is_padding: bool = False
    round_has_padding: bool = False
    padding_on_demand: bool = False
    step: StepPosition | None = None
    snapshot: Snapshot | None = None

    @property
    def is_optional_padding(self) -> bool:
        return self.is_padding and self.padding_on_demand


InfoAndBatch = tuple[BatchInfo, Any]
