"""Removing Trainer's older checkpoints, so that a crash leaves no half of one."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any

from paceline._internal.checkpoint.trainer_format.folders import TrainerFolder, checkpoints_in, step_of
from paceline._internal.checkpoint.trainer_format.record import Record

_EXTRAS_KEPT = 3


class RemovingWhole:
    """Stands in for `shutil` in Trainer's modules, which still choose what goes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(shutil, name)

    def rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if step_of(Path(path).name) is not None and not Path(path).is_symlink():
            TrainerFolder(Path(path)).remove()
        else:
            shutil.rmtree(path, *args, **kwargs)


def remove_older_extras(newest: TrainerFolder, train_call: int, best: str | None) -> None:
    """Of the checkpoints that Trainer did not ask for, keep a few."""
    spared = (newest.name, os.path.basename(best or ""))
    records = {each: Record.of(each.path) for each in checkpoints_in(newest.path.parent) if each.name not in spared}
    extras = [folder for folder, record in records.items() if record.is_extra and record.train_call == train_call]
    for folder in extras[: 1 - _EXTRAS_KEPT]:
        folder.remove()
