"""Giving a saved weight average to a callback that is added after the checkpoint was loaded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paceline._internal.loop.callbacks.registry import InternalCallback
from paceline._internal.loop.callbacks.weight_average import averages_of
from paceline._internal.loop.coordinator import StepCoordinator
from paceline._internal.runtime import process


class AwaitingAverages(InternalCallback):
    """A loaded checkpoint has averages that no callback took. One that is added before the next step gets its own.

    Args:
        names: Those of the callbacks that saved them.
        load: Called with a name, and the average to load into.
        origin: The checkpoint, if averages that stay unused are to get a warning.
    """

    def __init__(self, loop: StepCoordinator, names: set[str], load: Callable[[str, Any], None], origin: str) -> None:
        self._loop, self._names, self._load, self._origin = loop, names, load, origin
        for method in loop.callbacks.restore_added:  # Of an earlier load.
            loop.callbacks.remove(method.__self__)  # type: ignore[attr-defined]
        if names:
            loop.callbacks.add(self)

    def restore_added(self, callback: Any) -> None:
        for name, each in averages_of(self._loop).items():
            if each is callback and name in self._names:
                self._load(name, callback)
                self._names.remove(name)

    def before_optimizer_step(self) -> None:
        self._loop.callbacks.remove(self)
        if self._names and self._origin:
            process.warn(
                f"{self._origin} has a WeightAverage, and this run has none, so later checkpoints lack it. Call "
                "add_callback before the first step."
            )

    def after_reset(self) -> None:
        self._loop.callbacks.remove(self)
