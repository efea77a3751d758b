"""Comparing, timing and temporary files, for the checks."""

from __future__ import annotations

import contextlib
import shutil
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from paceline._internal.accelerator.accelerator import Accelerator
from paceline._internal.cli.self_test.report import CheckError
from paceline._internal.runtime.distributed.world import broadcast_object_list, gather_object

_WARM_UP, _REPEATS = 2, 5


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise CheckError(f"{what} is {found!s:.200}, and should be {expected!s:.200}")


def expect_close(what: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """The tolerance is relative to the norm, so no single element's rounding decides. NaN never passes."""
    error = float((found - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise CheckError(f"{what} differs from that of plain PyTorch by {error:.1%}, where {tolerance:.1%} is allowed")


def bytes_per_second(accelerator: Accelerator, size: int, transfer: Callable[[], object]) -> int:
    """The median speed of the slowest rank. All ranks transfer at once, as they do in a job."""
    device, seconds = torch.get_device_module(accelerator.device), []
    for _ in range(_WARM_UP + _REPEATS):
        device.synchronize()
        accelerator.wait_for_everyone()
        started = time.perf_counter()
        transfer()
        device.synchronize()
        seconds.append(time.perf_counter() - started)
    return round(size / float(max(gather_object([statistics.median(seconds[_WARM_UP:])]))))


@contextlib.contextmanager
def node_folder(accelerator: Accelerator) -> Iterator[Path]:
    """A temporary folder that the ranks of a node have in common. It has the same name on every node."""
    folder = Path(tempfile.gettempdir(), broadcast_object_list([f"paceline-test-{uuid.uuid4().hex}"])[0])
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        yield folder
        accelerator.wait_for_everyone()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
