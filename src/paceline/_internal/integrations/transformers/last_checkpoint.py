"""`get_last_checkpoint` gives the newest checkpoint that is whole."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import trainer_utils

from paceline._internal.integrations.transformers.patches import Patch


def is_wanted(trainer: Any) -> bool:
    return bool(trainer.args.save_strategy != "no")


def _newest_whole(get_last_checkpoint: Callable[[Any], str | None], folder: Any) -> str | None:
    # Scripts that only run a model import transformers' module too, so the rest loads here.
    from paceline._internal.checkpoint.trainer_format.newest import newest_seen_alone
    from paceline._internal.runtime.process import rank_info

    for saver in getattr(sys.modules.get(f"{__package__}.saver"), "active", ()):
        saver.wait()
        if saver.is_saving:  # A subclass asks for the folder that it is about to complete.
            return get_last_checkpoint(folder)
    get_last_checkpoint(folder)  # It raises if there is no such folder.
    search = newest_seen_alone(Path(folder), rank_info().size > 1)
    search.report()
    return None if search.found is None else os.path.join(folder, search.found.name)


PATCHES = [Patch(trainer_utils, "get_last_checkpoint", _newest_whole, ("folder",))]
