"""What a restarted job must know of a checkpoint, beyond Trainer's own state."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

FILE = "paceline_run.json"


@dataclass(frozen=True)
class Record:
    """A checkpoint without the file has these defaults.

    Attributes:
        train_call: How often the script had trained into this folder before.
        origin: The checkpoint that the script named to start from.
        is_extra: Trainer's own `save_strategy` did not ask for it.
        owes_evaluation: A signal ended the evaluation of this step.
        owes_epoch_end: The data is a stream. If this step was an epoch's last, Trainer had not found that out.
    """

    train_call: int = 0
    origin: str | None = None
    is_extra: bool = False
    owes_evaluation: bool = False
    owes_epoch_end: bool = False

    @classmethod
    def of(cls, folder: Path) -> Record:
        try:
            content = json.loads((folder / FILE).read_bytes())
            return cls(**{each.name: content[each.name] for each in fields(cls) if each.name in content})
        except (OSError, ValueError, TypeError):  # Damage is for the manifest to find.
            return cls()

    def write(self, folder: Path) -> None:
        if self != Record():
            (folder / FILE).write_text(json.dumps(asdict(self), indent=1) + "\n")
