"""TRL refuses packing under `cp_size`, since Accelerate's attention would mix the documents. Paceline's does not.

TRL checks after it has packed the data and built the `Trainer`, so the two arguments are hidden from then on only.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from paceline._internal.integrations.transformers.context_parallel import is_wanted as is_wanted
from paceline._internal.integrations.transformers.patches import Patch

_being_built: dict[int, ExitStack] = {}


def _allow_packing(initialize: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    with ExitStack() as undo:
        _being_built[id(trainer)] = undo
        undo.callback(_being_built.pop, id(trainer))
        initialize(trainer, *args, **kwargs)


def attach(trainer: Any) -> None:
    if id(trainer) in _being_built and is_wanted(trainer):
        for name in ("packing", "eval_packing"):
            _being_built[id(trainer)].callback(setattr, trainer.args, name, getattr(trainer.args, name))
            setattr(trainer.args, name, False)


PATCHES = [Patch(sys.modules["trl.trainer.sft_trainer"].SFTTrainer, "__init__", _allow_packing, ("model", "args"))]
