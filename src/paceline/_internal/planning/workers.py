"""Simulating several layouts at a time."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_MOST_WORKERS = 8
_function: Callable[[Any], Any]


def in_parallel(function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """`map` in forked processes, which inherit the model and the imports. Only on Linux is forking safe."""
    if sys.platform != "linux" or (count := min(len(os.sched_getaffinity(0)), len(items), _MOST_WORKERS)) < 2:
        yield from map(function, items)
        return
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (function,)) as pool:
        yield from pool.map(_call, items)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.


def _call(item: Any) -> Any:
    return _function(item)
