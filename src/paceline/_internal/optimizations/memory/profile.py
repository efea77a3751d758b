"""What a forward and backward pass holds over time, and which blocks may keep their activations beside that."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# For the workspaces that kernels allocate and free unseen.
_MARGIN = 1.03


class Mode(enum.Enum):
    KEEP = "keep"
    RECOMPUTE = "recompute"
    OFFLOAD = "offload"


class Growth(enum.IntEnum):
    """How a tensor's size follows the batch's. One of unknown kind is taken to grow with it, but never to shrink."""

    FIXED = 0
    UNKNOWN = 1
    LINEAR = 2
    QUADRATIC = 3


class Scale(NamedTuple):
    """A batch's size, and the length of its samples, over those of the measured batch."""

    size: float = 1.0
    length: float = 1.0

    def factors(self) -> NDArray[np.float64]:
        return np.multiply([1.0, max(self.size, 1.0), self.size, self.size * max(self.length, 1.0)], _MARGIN)


class Call(NamedTuple):
    """One call of a block. What it keeps stays from the moment `start` to the moment `end`. Bytes are by `Growth`."""

    block: int
    start: int
    end: int
    inputs: NDArray[np.float64]
    activations: NDArray[np.float64]


class Plan(NamedTuple):
    modes: tuple[Mode, ...]
    peak: int


@dataclass
class Profile:
    """Of a pass in which every block was in the mode `least`.

    Attributes:
        held: For each moment, the bytes of each kind of `Growth` that the pass holds.
        communicates: Some block has a collective in it, which recomputation repeats.
    """

    held: NDArray[np.float64]
    calls: list[Call]
    blocks: int
    least: Mode
    communicates: bool

    def plan(self, scale: Scale, room: float) -> Plan:
        """The last blocks keep their activations, since the backward pass frees those first."""
        factors = scale.factors()
        held, modes = self.held @ factors, [self.least] * self.blocks
        for mode in [Mode.RECOMPUTE] * (self.least is Mode.OFFLOAD) + [Mode.KEEP]:
            is_full = False
            for block in reversed(range(self.blocks)):
                more, calls = held.copy(), [each for each in self.calls if each.block == block]
                for call in calls:
                    more[call.start : call.end] += (call.activations if mode is Mode.KEEP else call.inputs) @ factors
                # A frozen block has nothing to free, and neither has one that checkpoints itself.
                is_free = all(call.activations.sum() <= call.inputs.sum() / 8 for call in calls) and mode is Mode.KEEP
                if is_free or (not is_full and more.max() <= room):
                    held, modes[block] = more, mode
                else:
                    is_full = True
            if is_full:
                break
        return Plan(tuple(modes), int(held.max()))
