"""Removing Trainer's older checkpoints, so that a crash leaves no half of one."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline._internal.checkpoint.trainer_format.folders import TrainerFolder, checkpoints_in, step_of
from paceline._internal.checkpoint.trainer_format.record import Record

_EXTRAS_KEPT = 3


class RemovingWhole:
    """Stands in for `shutil` in Trainer's modules, which still choose what goes.

    Args:
        best_in: Gives the names of the checkpoints in a folder that stay all the same.
    """

    def __init__(self, best_in: Callable[[Path], set[str]]) -> None:
        self._best_in = best_in

    def __getattr__(self, name: str) -> Any:
        return getattr(shutil, name)

    def rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if step_of(Path(path).name) is None or Path(path).is_symlink():
            shutil.rmtree(path, *args, **kwargs)
        elif Path(path).name not in self._best_in(Path(path).parent):
            TrainerFolder(Path(path)).remove()


def remove_older_extras(newest: TrainerFolder, train_call: int, best: set[str]) -> None:
    """Of the checkpoints that Trainer did not ask for, keep a few."""
    spared = {newest.name, *best}
    records = {each: Record.of(each.path) for each in checkpoints_in(newest.path.parent) if each.name not in spared}
    extras = [folder for folder, record in records.items() if record.is_extra and record.train_call == train_call]
    for folder in extras[: 1 - _EXTRAS_KEPT]:
        folder.remove()
