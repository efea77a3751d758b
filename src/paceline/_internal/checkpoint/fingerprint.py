"""A checksum of a tensor that its shards add up to, however it is sharded. It is computed on their devices.

Each element's bits are multiplied by one odd number for each of its indices, and all is summed modulo 2**64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

MODULUS = 2**64
_AT_ONCE = 2**24  # Elements. Each takes 16 bytes meanwhile.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(block: torch.Tensor, starts: Sequence[int]) -> torch.Tensor:
    """That of the shard which lies at `starts` in the whole tensor."""
    if block.device.type in ("mps", "xla"):  # Their 64-bit integers are incomplete.
        block = block.cpu()
    if block.is_complex():
        block, starts = torch.view_as_real(block), [*starts, 0]
    block, starts = torch.atleast_1d(block), list(starts) or [0]
    total = torch.zeros((), dtype=torch.int64, device=block.device)
    rows = max(1, _AT_ONCE // max(1, math.prod(block.shape[1:])))
    for first in range(0, len(block) if block.numel() else 0, rows):
        sums = _bits(block[first : first + rows])
        for axis in reversed(range(block.ndim)):
            start = starts[axis] + (first if axis == 0 else 0)
            sums = (sums * _factors(axis, start, sums.shape[-1], block.device)).sum(-1)
        total += sums
    return total


def _bits(values: torch.Tensor) -> torch.Tensor:
    """Those of a 16-bit float are the ones that it has in 32 bits, since some strategies widen weights."""
    if values.dtype == torch.bfloat16:
        return values.view(torch.int16).long() * 2**16
    values = values.float() if values.dtype == torch.float16 else values
    return values.view(_INTEGERS[values.dtype.itemsize]).long()


@functools.lru_cache(maxsize=32)
def _factors(axis: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    mixed = torch.arange(start + 1, start + count + 1, device=device) + (axis << 48)
    for multiplier in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        mixed = mixed * multiplier
        mixed = mixed ^ (mixed >> 29)
    return mixed | 1
